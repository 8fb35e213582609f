"""OpenAI's /v1/completions."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from preprocess_service.answers.text import join_pieces
from preprocess_service.fronts.http.bodies import Count, Json, Refused, described_as, read_ids
from preprocess_service.fronts.http.dialects.choices import ChoicesAnswer, ChoicesBody
from preprocess_service.fronts.http.dialects.logprobs import Offsets, Row, as_columns, as_ranked, find_in_text, spell
from preprocess_service.fronts.http.front import Front, Model, check_answer_size
from preprocess_service.fronts.http.running import PromptFacts
from preprocess_service.fronts.http.translation import Translation
from tandem.errors import FieldError
from tandem.v1.generation_pb2 import GenerateRequest, GetModelInfoResponse
from tandem.v1.outputs_pb2 import Output, TokenLogprobs
from tandem.values import shown
from tandem.vocabulary import Vocabulary

_DEFAULT_TOKENS = 16


class CompletionBody(ChoicesBody):
    prompt: Annotated[Any, described_as(str | list[str] | list[int] | list[list[int]])]
    echo: bool = False
    logprobs: Count | None = None
    best_of: Count = 1
    suffix: Annotated[Any, Refused("write the model's own fill-in tokens in the prompt", but=("",))] = None

    def translate(self, info: GetModelInfoResponse) -> Translation:
        """All but the prompts."""
        translation = self.read_options(info.defaults)
        self.read_answer_form(translation, has_encoder=info.is_encoder_decoder)
        translation.names |= dict.fromkeys(("prompt.text", "prompt.tokens", "prompt.tokens.ids", "inputs"), "prompt")
        config, output = translation.request.config, translation.request.output
        if self.best_of not in (1, config.num_return_sequences):
            raise FieldError("best_of", f"got {self.best_of}; must be 1 or n. num_beams searches for the best")
        if not (config.HasField("max_new_tokens") or config.HasField("max_length")):
            config.max_new_tokens = max(_DEFAULT_TOKENS, config.min_new_tokens)
        if self.logprobs is not None:
            output.logprobs = self.logprobs
            if self.echo:
                if info.is_encoder_decoder:
                    raise FieldError("echo", "cannot have logprobs: this model's prompt goes to an encoder, unscored")
                if self.prompt_logprobs not in (None, self.logprobs):
                    raise FieldError("prompt_logprobs", "must equal logprobs, which echo gives for the prompt too")
                output.prompt_logprobs = self.logprobs
                translation.names["output.prompt_logprobs"] = "logprobs"
        return translation


class _Echo(NamedTuple):
    text: str = ""
    rows: tuple[Row, ...] = ()


class CompletionAnswer(ChoicesAnswer):
    def __init__(self, body: CompletionBody, model: Model, front: Front) -> None:
        translation = body.translate(model.model_info())
        super().__init__("cmpl", "text_completion", body, translation, model)
        self.requests, self.echoes = _for_each_prompt(body.prompt, front), body.echo
        self.shared = translation.request
        self._scores, self._ranks = body.logprobs is not None, body.prompt_logprobs is not None
        self._keeps_special = body.keep_special_tokens
        self._placers: dict[tuple[int, int], _Placer] = {}
        # A prompt's choices begin together, and share these.
        self._opening: tuple[int, _Echo, Json] = (-1, _Echo(), {})
        if self.is_batch:
            self.batch_bytes = self._prompt_bytes + self.shared.ByteSize()
        if body.echo and not body.stream:
            check_answer_size(self._prompt_bytes * self.choices_per_prompt, front.max_answer_bytes)

    @cached_property
    def _prompt_bytes(self) -> int:
        """It serializes them, which the usual call has no need of."""
        return sum(request.prompt.ByteSize() for request in self.requests)

    def choice(self, prompt: PromptFacts, output: Output, *, is_first: bool) -> Json:
        echo, extra = self._open(prompt) if is_first else (_Echo(), {})
        choice = {"text": echo.text + output.text, "logprobs": None} | extra
        if self._scores:
            key = prompt.position, output.index
            if is_first:
                pieces = _Pieces(self.model.vocabulary, prompt.token_ids, keep_special=self._keeps_special)
                self._placers[key] = _Placer(pieces, len(echo.text))
            choice["logprobs"] = as_columns([*echo.rows, *self._placers[key].place(output)])
        return choice

    def _open(self, prompt: PromptFacts) -> tuple[_Echo, Json]:
        if self._opening[0] != prompt.position:
            extra = {"prompt_logprobs": as_ranked(prompt.logprobs)} if self._ranks else {}
            self._opening = prompt.position, self._echo(prompt) if self.echoes else _Echo(), extra
        return self._opening[1:]

    def _echo(self, prompt: PromptFacts) -> _Echo:
        given, vocabulary = self.requests[prompt.position].prompt, self.model.vocabulary
        pieces: Iterable[bytes]
        if given.HasField("text"):
            text, pieces = given.text, find_in_text(given.text, prompt.token_ids, vocabulary)
        else:
            # An encoder's ids are not among the prompt's facts.
            ids = prompt.token_ids or given.tokens.ids
            pieces = list(map(_Pieces(vocabulary, (), keep_special=True).of, ids))
            text = join_pieces(pieces).decode(errors="replace")
        if not self._scores:
            return _Echo(text)
        first, *offsets = map(Offsets().add, pieces)
        unscored = Row(spell(vocabulary.pieces[prompt.token_ids[0]]), None, None, first)
        return _Echo(text, (unscored, *map(Row.of, prompt.logprobs, offsets)))


class _Pieces:
    """The bytes that each token in turn adds to a text."""

    def __init__(self, vocabulary: Vocabulary, earlier_ids: Iterable[int], *, keep_special: bool) -> None:
        self._pieces, self._hidden = vocabulary.pieces, frozenset() if keep_special else vocabulary.special_ids
        self._strips_space = vocabulary.strips_leading_space and vocabulary.opens_text(earlier_ids)

    def of(self, token: int) -> bytes:
        piece = b"" if token in self._hidden else self._pieces[token]
        if piece and self._strips_space:
            self._strips_space = False
            return piece.removeprefix(b" ")
        return piece


class _Placer:
    """Gives one output's tokens their offsets. A token waits for its text, which a stop string may yet cut off."""

    def __init__(self, pieces: _Pieces, start: int) -> None:
        self._pieces, self._offsets, self._length = pieces, Offsets(start), start
        self._waiting: list[tuple[TokenLogprobs, int]] = []

    def place(self, output: Output) -> Iterator[Row]:
        self._length += len(output.text)
        waiting = self._waiting + [
            (each, self._offsets.add(self._pieces.of(each.token.id))) for each in output.logprobs
        ]
        ready = len(waiting) if output.finish_reason else sum(offset <= self._length for _, offset in waiting)
        self._waiting = waiting[ready:]
        return (Row.of(scores, min(offset, self._length)) for scores, offset in waiting[:ready])


def _for_each_prompt(given: Any, front: Front) -> list[GenerateRequest]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > (most := front.settings.max_batch_size):
        raise FieldError("prompt", f"got {len(prompts)} prompts; at most {most} are allowed")
    requests = []
    for prompt in prompts:
        requests.append(request := GenerateRequest())
        if isinstance(prompt, str):
            request.prompt.text = prompt
        elif isinstance(prompt, list):
            request.prompt.tokens.SetInParent()
            request.prompt.tokens.ids.extend(read_ids(prompt, front.settings.max_prompt_length, "prompt"))
        else:
            raise FieldError("prompt", f"got {shown(prompt)}; must be a string, token ids, or an array of either")
    return requests
