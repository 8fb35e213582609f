"""Turns an EngineRequest into a task, or refuses it. The engine's loop sees only requests that have passed here."""

import dataclasses
import secrets
from typing import Any

from engine_service.cache.prompt import Adapter, Prompt
from engine_service.intake.config import OptionReader
from engine_service.intake.inputs import PromptReader
from engine_service.intake.internals import InternalsIntake, asks_for_internals
from engine_service.intake.layout import read_layout
from engine_service.intake.pooling import accept_pooling
from engine_service.intake.speech import SpeechIntake
from engine_service.loop.task import Task
from engine_service.options.options import Mode, Options, OutputOptions
from engine_service.options.ranges import check_range
from engine_service.options.resolve import resolve_lengths, resolve_options
from engine_service.request.draws import Draws, TorchDraws
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.resources import Resources
from engine_service.strategies.assisted import assisted
from engine_service.strategies.beam import beam_search
from engine_service.strategies.sample import sample
from tandem.errors import FieldError
from tandem.options.table import Range
from tandem.settings.listen import ListenSettings
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.inputs_pb2 import ProcessorInputs

_STRATEGIES: dict[Mode, Strategy] = {
    Mode.GREEDY: sample,
    Mode.SAMPLE: sample,
    Mode.BEAM_SEARCH: beam_search,
    Mode.BEAM_SAMPLE: beam_search,
    Mode.ASSISTED: assisted,
}
_LIGHT_REQUEST_BYTES = 16 * 1024


class Intake:
    def __init__(
        self, resources: Resources, max_answer_bytes: int = ListenSettings.max_unread_megabytes * 2**20
    ) -> None:
        self._resources, self._prompts = resources, PromptReader(resources)
        self._speech = SpeechIntake(resources, resources.speech) if resources.speech else None
        self._internals = InternalsIntake(resources, max_answer_bytes)
        self._options = OptionReader(resources.host.vocab_size, resources.settings)

    @staticmethod
    def is_light(message: EngineRequest, size: int) -> bool:
        """Whether `accept` is sure to be too quick to hold up the event loop."""
        config = message.config
        runs_code = config.logits_processors or config.stopping_criteria or config.HasField("custom_generate")
        compiles = config.HasField("constraint") or message.layout.HasField("thought") or message.layout.triggers
        return not runs_code and not compiles and size < _LIGHT_REQUEST_BYTES

    def accept(self, message: EngineRequest, submission: Any, adapter: Adapter | None = None) -> Task:
        """The request's `adapter` is given if it had to be loaded."""
        resources, settings = self._resources, self._resources.settings
        adapter = adapter or resources.adapters.at_hand(message.adapter)
        if resources.main.model.pooler is not None or message.HasField("pooling"):
            return accept_pooling(message, resources, self._prompts, submission, adapter)
        requested = self._options.read(message.config)
        options = resources.languages.resolve(resolve_options(requested, resources.defaults), requested)
        prompt = self._read(message.inputs, "inputs", options, adapter)
        negative = self._negative(message, prompt, options)
        self._check_fit(options, requested, prompt)
        if resources.speech is not None:
            wanted = resources.speech.resolve(
                requested.get("transcription"), prompt.tokens, use_defaults=options.use_model_defaults
            )
            options = dataclasses.replace(options, transcription=wanted)
        layout = read_layout(message.layout, options, resources.host.vocab_size)
        output_options = dataclasses.replace(self._output_options(message, prompt), shown_tokens=layout.shown_tokens)

        longest = max(len(part.tokens) + max(part.position_shift, 0) for part in (prompt, negative) if part is not None)
        padded = len(prompt.tokens) + message.inputs.padding_tokens
        lengths = resolve_lengths(options, requested, padded, resources.main.lane.context_length - longest)
        draws = self._draws(message, options)
        request = Request(resources.host, prompt, options, output_options, lengths, draws, negative)
        request.grammar = resources.grammars.compile(options, layout, settings.max_constraint_bytes)
        custom = resources.plugins.attach(request)
        strategy = custom or _STRATEGIES[options.mode]
        # Built now, which keeps the work off the engine's thread.
        _ = request.rules
        if self._speech is not None:
            strategy = self._speech.accept(message, request, lambda own: custom or _STRATEGIES[own.mode])
        if asks_for_internals(message.output):
            return self._internals.accept(message.output, request, strategy, submission)
        return Task(request, strategy, submission)

    def _read(self, inputs: ProcessorInputs, field: str, options: Options, adapter: Adapter | None) -> Prompt:
        if inputs.HasField("encoder_decoder"):
            languages, pair = self._resources.languages, inputs.encoder_decoder
            languages.mark_source(pair.encoder_prompt_token_ids, options)
            languages.mark_prefix(pair.decoder_prompt_token_ids, options, has_positions=bool(pair.decoder_position_ids))
        return self._prompts.read(inputs, field, options, adapter)

    def _output_options(self, message: EngineRequest, prompt: Prompt) -> OutputOptions:
        # The other fields are the preprocessor's.
        given = {field.name: value for field, value in message.output.ListFields()}
        options = OutputOptions(**{name: value for name, value in given.items() if hasattr(OutputOptions, name)})
        alternatives = Range(0, self._resources.settings.max_logprobs)
        check_range("output.logprobs", options.logprobs or 0, alternatives)
        check_range("output.prompt_logprobs", options.prompt_logprobs or 0, alternatives)
        if options.processed_logprobs and options.logprobs is None:
            raise FieldError("output.processed_logprobs", "is set, but it needs logprobs")
        if options.prompt_logprobs is not None and not prompt.has_ids:
            raise FieldError("output.prompt_logprobs", "is set, but a prompt of embeddings has no tokens to score")
        return options

    def _draws(self, message: EngineRequest, options: Options) -> Draws:
        if options.seed is not None:
            return TorchDraws(options.seed) if self._resources.draws_as_torch else Draws(options.seed)
        return Draws(message.random_key if message.HasField("random_key") else secrets.randbits(64))

    def _negative(self, message: EngineRequest, prompt: Prompt, options: Options) -> Prompt | None:
        given = message.HasField("negative_inputs")
        if options.guidance_scale == 1:
            if given and not message.config.HasField("guidance_scale"):
                raise FieldError("negative_inputs", "a negative prompt needs config.guidance_scale")
            return None
        if given:
            negative = self._read(message.negative_inputs, "negative_inputs", options, prompt.adapter)
            if prompt.source is not None and len(negative.tokens) == 1:
                # Only the encoder's input differs, unless the negative prompt has a decoder prefix of its own.
                return dataclasses.replace(negative, tokens=prompt.tokens, positions=prompt.positions)
            return negative
        if prompt.source is not None or not prompt.has_ids:
            problem = "guidance needs a negative prompt with embeddings or an encoder's prompt"
            raise FieldError("negative_inputs", problem)
        return Prompt(prompt.tokens[-1:], scope=prompt.scope, is_shared=prompt.is_shared, adapter=prompt.adapter)

    def _check_fit(self, options: Options, requested: dict[str, Any], prompt: Prompt) -> None:
        """Refuses options that this server, model or prompt cannot honour."""
        resources = self._resources
        if options.use_assistant and resources.draft is None:
            raise FieldError("config.use_assistant", "is set, but the engine was started with no --assistant-model")
        if options.transcription is not None and resources.speech is None:
            raise FieldError("config.transcription", "is set, but this is not a speech model")
        if prompt.source is None and "decoder_start_token_id" in requested:
            raise FieldError("config.decoder_start_token_id", "is set, but this model has no encoder")
        for name in ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"):
            is_asked = requested.get(name) not in (None, getattr(Options, name))
            if is_asked and not (prompt.source or prompt).has_ids:
                raise FieldError(f"config.{name}", f"got {requested[name]}; it needs a prompt of tokens")
