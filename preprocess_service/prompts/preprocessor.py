"""Chooses how each kind of prompt is read, for decoder-only and for encoder-decoder models."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

from preprocess_service.media.items import MediaItem, MediaSource, PlacedItem
from preprocess_service.media.loader import MediaLoader
from preprocess_service.media.options import MediaOptions
from preprocess_service.prompts.chat import ChatTemplate, Conversation
from preprocess_service.prompts.checks import Room, check_range
from preprocess_service.prompts.embeds import read_embeds
from preprocess_service.prompts.placeholders import Placeholders
from preprocess_service.prompts.tokenize import TextTokenizer
from preprocess_service.prompts.tokens import Cut, TokenReader, Tokens, read_cut
from tandem.checkpoint import Checkpoint
from tandem.errors import ContextOverflow, FieldError
from tandem.security.keys import Caller
from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1 import inputs_pb2 as pb
from tandem.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Options:
    """What a Prompt says about all of its parts."""

    field: str
    add_special_tokens: bool | None
    cut: Cut | None
    media: MediaOptions
    salt: str | None
    caller: Caller
    room: Room
    add_generation_prompt: bool = True


@dataclass(frozen=True)
class _Source:
    """What a decoder-only model, or an encoder, reads."""

    tokens: Tokens = field(default_factory=lambda: Tokens([]))
    embeds: pb.Tensor | None = None
    media: list[PlacedItem] = field(default_factory=list)


class Preprocessor:
    """Safe to call from many threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        vocabulary: Vocabulary,
        settings: PreprocessSettings,
        listen: ListenSettings | None = None,
    ) -> None:
        config, context = checkpoint.text_config, checkpoint.context_length
        self._model = checkpoint.name
        self._vocabulary = vocabulary
        self._has_encoder = bool(getattr(checkpoint.config, "is_encoder_decoder", False))
        self._width = int(config.hidden_size)
        self._decoder_room = Room(context - 1, f"to leave room for output in the context of {context}")
        self._room = self._decoder_room
        if self._has_encoder:
            self._room = Room(checkpoint.encoder_context_length, "which is the encoder's context")
        self._start_id = checkpoint.read_json("generation_config.json").get(
            "decoder_start_token_id", getattr(config, "decoder_start_token_id", None)
        )
        longest = settings.max_prompt_length
        self._any_room = Room(longest, "which is --max-prompt-length")
        # GPT-2 and its kin look token types up among the tokens' own embeddings.
        types = getattr(config, "type_vocab_size", None) or config.vocab_size
        self._reader = TokenReader(config.vocab_size, types, context, longest)
        self._tokenizer = TextTokenizer(tokenizer, longest)
        self._media = MediaLoader(checkpoint, tokenizer, settings)
        vision = self._media.vision
        if vision and listen:
            vision.max_bytes = listen.max_message_megabytes * 2**20
        self._placeholders = Placeholders(vision, self._tokenizer) if vision else None
        self._chat = ChatTemplate(checkpoint, tokenizer, vocabulary, settings, takes_parts=bool(vision))
        self.conventions = self._chat.conventions

    def process(self, prompt: pb.Prompt, field: str, caller: Caller) -> pb.ProcessorInputs:
        options = self._options(prompt, field, caller)
        kind = prompt.WhichOneof("kind")
        if kind in ("chat", "encoder_decoder") and prompt.media:
            raise FieldError(f"{field}.media", f"is set beside {kind}, which carries its media inside")
        pair = prompt.encoder_decoder
        if options.add_special_tokens and kind not in ("text", "chat") and not _has_text(pair):
            raise FieldError(f"{field}.tokenization.add_special_tokens", "got true, which needs text or a chat")
        if self._has_encoder:
            inputs = self._for_encoder_decoder(prompt, options)
        elif kind == "encoder_decoder":
            raise FieldError(f"{field}.{kind}", f"{self._model} has no encoder; send text, tokens, embeds or a chat")
        else:
            inputs = self._for_decoder_only(prompt, options)
        inputs.fingerprint = self._vocabulary.fingerprint
        return inputs

    def tokenize(self, prompt: pb.Prompt, caller: Caller, *, add_generation_prompt: bool) -> list[int]:
        """The ids of the prompt that the model, or its encoder, would read, whether or not they fit its context."""
        options = self._options(prompt, "prompt", caller)
        options = replace(options, room=self._any_room, add_generation_prompt=add_generation_prompt)
        if prompt.HasField("text") and not prompt.media and not options.cut:
            special = options.add_special_tokens is not False
            return self._tokenizer.tokenize(prompt.text, "prompt.text", None, add_special_tokens=special).ids
        return self._read_prompt(prompt, options).tokens.ids

    def _options(self, prompt: pb.Prompt, field: str, caller: Caller) -> _Options:
        tokenization = prompt.tokenization
        return _Options(
            field,
            add_special_tokens=tokenization.add_special_tokens if tokenization.HasField("add_special_tokens") else None,
            cut=read_cut(tokenization, f"{field}.tokenization", chat=prompt.HasField("chat")),
            media=self._media.read_options(prompt.mm_processor_kwargs, f"{field}.mm_processor_kwargs"),
            salt=prompt.cache_salt if prompt.HasField("cache_salt") else None,
            caller=caller,
            room=self._room,
        )

    def _for_decoder_only(self, prompt: pb.Prompt, options: _Options) -> pb.ProcessorInputs:
        source = self._read_prompt(prompt, options)
        tokens = source.tokens
        inputs = pb.DecoderOnlyInputs(
            prompt_token_ids=tokens.ids,
            prompt_embeds=source.embeds,
            position_ids=tokens.positions,
            token_type_ids=tokens.types,
            mm_processor_kwargs=prompt.mm_processor_kwargs,
            cache_salt=options.salt,
        )
        whole = pb.ProcessorInputs(
            decoder_only=inputs, prompt=tokens.text, truncated_tokens=tokens.truncated, padding_tokens=tokens.padding
        )
        for placed in source.media:
            placed.add_to(whole.decoder_only.multi_modal_data)
        return whole

    def _for_encoder_decoder(self, prompt: pb.Prompt, options: _Options) -> pb.ProcessorInputs:
        pair, field = prompt.encoder_decoder, f"{options.field}.encoder_decoder"
        prefix = self._read_prefix(pair.decoder, f"{field}.decoder", options)
        skips_encoder = pair.HasField("encoder_outputs")
        if not prompt.HasField("encoder_decoder"):
            source = self._read_prompt(prompt, options)
        elif skips_encoder:
            source = self._read_embeds(pair.encoder_outputs, f"{field}.encoder_outputs", options)
        else:
            source = self._read_singleton(pair.encoder, f"{field}.encoder", options)
        inputs = pb.EncoderDecoderInputs(
            encoder_prompt_token_ids=source.tokens.ids,
            encoder_prompt_embeds=None if skips_encoder else source.embeds,
            encoder_outputs=source.embeds if skips_encoder else None,
            decoder_prompt_token_ids=prefix.ids,
            decoder_position_ids=prefix.positions,
            mm_processor_kwargs=prompt.mm_processor_kwargs,
            cache_salt=options.salt,
        )
        tokens = source.tokens
        whole = pb.ProcessorInputs(
            encoder_decoder=inputs, prompt=tokens.text, truncated_tokens=tokens.truncated, padding_tokens=prefix.padding
        )
        for placed in source.media:
            placed.add_to(whole.encoder_decoder.encoder_multi_modal_data)
        return whole

    def _read_prompt(self, prompt: pb.Prompt, options: _Options) -> _Source:
        if prompt.HasField("chat") and not self._media.speech:
            return self._read_chat(prompt.chat, f"{options.field}.chat", options)
        return self._read_singleton(prompt, options.field, options)

    def _read_singleton(self, prompt: pb.Prompt | pb.SingletonPrompt, field: str, options: _Options) -> _Source:
        kind = prompt.WhichOneof("kind")
        self._media.check_count(len(prompt.media), f"{field}.media")
        media = [MediaSource(item, f"{field}.media[{index}]") for index, item in enumerate(prompt.media)]
        if self._media.speech:
            return self._read_speech(kind, media, field, options)
        if kind is None:
            raise FieldError(field, "is empty; a prompt needs text, tokens, embeds or a chat")
        if kind == "embeds":
            if media:
                raise FieldError(f"{field}.media", "is set beside embeds, which have no placeholders to fill")
            return self._read_embeds(prompt.embeds, f"{field}.embeds", options)
        items = self._load(media, options, options.room)
        field = f"{field}.{kind}"
        if kind == "text":
            if not prompt.text:
                raise FieldError(field, "is empty; a prompt needs at least 1 token")
            add_special_tokens = options.add_special_tokens is not False
            tokens = self._tokenize(prompt.text, items, field, options, add_special_tokens=add_special_tokens)
            return self._finish(tokens, items, field, options)
        if self._has_encoder:
            _refuse_columns(prompt.tokens, ("position_ids", "token_type_ids"), field, "an encoder")
        tokens = self._reader.read(prompt.tokens, field, None if options.cut else options.room)
        if self._placeholders:
            self._placeholders.expand_ids(tokens, items, f"{field}.ids")
        tokens.protect_ends(self._vocabulary.special_ids)
        return self._finish(tokens, items, f"{field}.ids", options)

    def _read_speech(self, kind: str | None, media: list[MediaSource], field: str, options: _Options) -> _Source:
        if kind is not None:
            problem = f"{self._model} reads audio; send it as media, and any forced text as the decoder's prompt"
            raise FieldError(f"{field}.{kind}", problem)
        if len(media) != 1:
            raise FieldError(f"{field}.media", f"got {len(media)} items; {self._model} needs exactly 1 audio clip")
        if options.cut:
            raise FieldError(options.cut.field, f"got {options.cut.length}, but audio has no tokens to cut")
        return _Source(media=[PlacedItem(item) for item in self._load(media, options, None)])

    def _read_embeds(self, tensor: pb.Tensor, field: str, options: _Options) -> _Source:
        embeds, truncated = read_embeds(tensor, field, self._width, options.room, options.cut)
        return _Source(Tokens([], truncated=truncated), embeds)

    def _read_chat(self, chat: pb.Chat, field: str, options: _Options) -> _Source:
        cut = options.cut
        drops_turns = cut is not None and cut.side == pb.TRUNCATION_OLDEST_TURNS
        media = self._chat.media_of(chat, field)
        self._media.check_count(len(media), f"{field}.messages")
        conversation = self._chat.read(chat, self._load(media, options, None if drops_turns else options.room), field)
        tokens = self._tokenize_chat(conversation, field, options)
        if cut and drops_turns and len(tokens.ids) > cut.length:
            whole = len(tokens.ids)
            conversation = self._drop_oldest_turns(conversation, cut, field, options)
            tokens = self._tokenize_chat(conversation, field, options)
            if len(tokens.ids) > cut.length:
                problem = f"got {cut.length}; the system message and the last turn alone need {len(tokens.ids)} tokens"
                raise FieldError(cut.field, problem)
            tokens.truncated = whole - len(tokens.ids)
        return self._finish(tokens, conversation.media, field, options)

    def _drop_oldest_turns(self, conversation: Conversation, cut: Cut, field: str, options: _Options) -> Conversation:
        """Keeps as many turns as fit, or the last if none does."""

        def fits(start: int) -> bool:
            try:
                return len(self._tokenize_chat(conversation.from_message(start), field, probing).ids) <= cut.length
            except ContextOverflow:
                return False

        # With no cut, a text that is far too long is known by its beginning.
        probing = replace(options, cut=None, room=Room(cut.length, ""))
        # Each turn costs a token at least, which bounds the search however long the conversation is.
        starts = conversation.turn_starts[-cut.length :] or [0]
        first_that_fits = bisect_left(starts, True, hi=len(starts) - 1, key=fits)
        return conversation.from_message(starts[first_that_fits])

    def _tokenize_chat(self, conversation: Conversation, field: str, options: _Options) -> Tokens:
        text = self._chat.render(conversation, field, add_generation_prompt=options.add_generation_prompt)
        add_special_tokens = bool(options.add_special_tokens)
        tokens = self._tokenize(text, conversation.media, field, options, add_special_tokens=add_special_tokens)
        if tokens.opening and tokens.ids[:2] == [self._tokenizer.bos_id] * 2:
            del tokens.ids[0]
        tokens.protect_ends(self._vocabulary.special_ids)
        return tokens

    def _read_prefix(self, prompt: pb.SingletonPrompt, field: str, options: _Options) -> Tokens:
        """The text that an encoder-decoder's output must begin with."""
        kind = prompt.WhichOneof("kind")
        if prompt.media or kind == "embeds":
            raise FieldError(f"{field}.{'media' if prompt.media else kind}", "a decoder's prompt is text or tokens")
        if kind is None:
            return Tokens([])
        field, room = f"{field}.{kind}", self._decoder_room
        if kind == "text":
            special = bool(options.add_special_tokens)
            tokens = self._tokenizer.tokenize(prompt.text, field, room, add_special_tokens=special, for_decoder=True)
        else:
            _refuse_columns(prompt.tokens, ("token_type_ids",), field, "the decoder of an encoder-decoder")
            tokens = self._reader.read(prompt.tokens, field, room)
        has_start_token = tokens.ids[:1] == [self._start_id]
        length = len(tokens.ids) if has_start_token else len(tokens.ids) + 1
        if length > room.tokens:
            raise room.overflow(field, f"{length} tokens, counting the decoder's start token")
        return tokens

    def _load(self, media: list[MediaSource], options: _Options, room: Room | None) -> list[MediaItem]:
        """Stops as soon as the media alone cannot fit."""
        items: list[MediaItem] = []
        salt = options.caller.scoped(options.salt)
        for source in media:
            items.append(self._media.load(source.message, source.field, options.media, salt))
            if room and self._media.vision:
                needed = sum(sum(each.runs) for each in items)
                if needed > room.tokens:
                    raise room.overflow(source.field, f"{needed} tokens of media up to this item")
                if (size := sum(each.size for each in items)) > (most := self._media.vision.max_bytes):
                    raise FieldError(
                        source.field, f"brings the media to {size} bytes once preprocessed; at most {most} are allowed"
                    )
        return items

    def _tokenize(
        self, text: str, items: list[MediaItem], field: str, options: _Options, *, add_special_tokens: bool
    ) -> Tokens:
        # A longer text is about to be refused, and could hold tens of millions of marks.
        if self._placeholders and len(text) <= self._any_room.tokens:
            text = self._placeholders.expand_text(text, items, field)
        room = None if options.cut else options.room
        tokens = self._tokenizer.tokenize(text, field, room, add_special_tokens=add_special_tokens)
        if not tokens.ids:
            raise FieldError(field, f"got {text[:80]!r}, which makes no token; a prompt needs at least 1")
        return tokens

    def _finish(self, tokens: Tokens, items: list[MediaItem], field: str, options: _Options) -> _Source:
        if self._placeholders:
            self._placeholders.check_none_stray(tokens.ids, items, field)
        if options.cut:
            tokens.truncate(options.cut)
        options.room.check(len(tokens.ids), field)
        # A tokenizer can have added tokens that the model has no embedding for.
        check_range(tokens.ids, self._reader.vocab_size, field)
        cut_field = options.cut.field if options.cut else field
        media = self._placeholders.locate(tokens.ids, items, cut_field) if self._placeholders else []
        return _Source(tokens, media=media)


def _has_text(pair: pb.EncoderDecoderPrompt) -> bool:
    return pair.encoder.HasField("text") or pair.decoder.HasField("text")


def _refuse_columns(prompt: pb.TokensPrompt, names: tuple[str, ...], field: str, reader: str) -> None:
    for name in names:
        if getattr(prompt, name):
            raise FieldError(f"{field}.{name}", f"is set, but {reader} takes none; leave it empty")
