"""Builds the tokenizer that a GGUF file describes, from transformers' classes.

transformers' own conversion splits text as GPT-2 does wherever it does not know better. It also drops Llama 3's whole
words, Qwen's and T5's normalization and the flag for a leading space, and adds tokens that the model lacks.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from tandem.errors import StartupError, first_line
from tandem.gguf.header import Header
from tandem.gguf.tokens import FILLER, KEYS, Token, read_tokens, token_id, without_fillers

_TEMPLATE = "tokenizer.chat_template"
_T5_SENTINELS = 100
# The file's name for each of transformers' roles.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# No tokenizer here does either.
_NEVER = {"normalizer.lowercase": False, "normalizer.strip_accents": False}


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words."""

    # A name in transformers' table of patterns. None is GPT-2's.
    pattern: str | None = None
    isolates_digits: bool = False
    composes: bool = False
    # A word that is in the vocabulary is one token, even where no merges lead to it.
    keeps_words: bool = False
    adds_bos: bool = False


# By tokenizer.ggml.pre.
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(isolates_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _Splitting("llama3", keeps_words=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting("qwen2", composes=True)),
    "qwen35": _Splitting("qwen35", composes=True),
    "gpt-4o": _Splitting("gpt-4o", keeps_words=True),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting("tekken", keeps_words=True, adds_bos=True)),
}


def chat_templates(header: Header) -> dict[str, str] | str | None:
    """The only one, or else each by its name."""
    main: str | None = header.get(_TEMPLATE, str, None)
    prefix = f"{_TEMPLATE}."
    named = {key.removeprefix(prefix): header.get(key, str) for key in header.metadata if key.startswith(prefix)}
    if named and main:
        named["default"] = main
    return named or main


def build_tokenizer(header: Header) -> Any:
    kind = header.get(f"{KEYS}model", str, "none")
    if kind not in _BUILDERS:
        raise _unknown(header, f"its {KEYS}model is {kind!r}, not one of {', '.join(_BUILDERS)}")
    _require(header, _NEVER)
    tokens = read_tokens(header)
    roles = {name: _text_in_role(header, tokens, role) for name, role in _ROLES.items()}
    try:
        tokenizer = _BUILDERS[kind](header, tokens, roles)
    except StartupError:
        raise
    except Exception as error:
        raise _unknown(header, f"its tokenizer is not valid: {first_line(error)}") from error
    for end in ("bos", "eos"):
        adds = header.get(f"{KEYS}add_{end}_token", bool, getattr(tokenizer, f"add_{end}_token"))
        if adds and getattr(tokenizer, f"{end}_token") is None:
            raise _unknown(header, f"it adds a token to each text, but lacks {KEYS}{end}_token_id")
        setattr(tokenizer, f"add_{end}_token", adds)
    tokenizer.chat_template = chat_templates(header)
    return tokenizer


def _text_in_role(header: Header, tokens: list[Token], role: str) -> str | None:
    index = token_id(header, role)
    # A token that the original lacks is no use as padding.
    return None if index is None or FILLER.fullmatch(tokens[index].text) else tokens[index].text


def _keep_whole(tokenizer: Any, tokens: list[Token]) -> Any:
    """These are found in the text before it is split. One that has a role is special, whatever its type."""
    special = {TokenType.CONTROL, TokenType.UNKNOWN}
    whole, with_roles = {*special, TokenType.USER_DEFINED}, set(tokenizer.all_special_tokens)
    tokenizer.add_tokens(
        [
            AddedToken(token.text, normalized=False, special=token.type in special or token.text in with_roles)
            for token in tokens
            if token.type in whole
        ]
    )
    return tokenizer


def _byte_level(header: Header, tokens: list[Token], roles: dict[str, Any]) -> Any:
    from transformers import GPT2Tokenizer
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    # Files from before this key existed do not say, and only for GPT-2 itself is the answer known.
    name = header.get(f"{KEYS}pre", str, "gpt-2" if header.architecture == "gpt2" else None)
    if name not in _SPLITTINGS:
        raise _unknown(header, f"its {KEYS}pre is {name!r}, not one of {', '.join(_SPLITTINGS)}")
    _require(header, {"add_space_prefix": False, "remove_extra_whitespaces": False})
    splitting, tokens = _SPLITTINGS[name], without_fillers(tokens)
    adds_bos = splitting.adds_bos and roles["bos_token"] is not None
    vocab = {token.text: token.id for token in tokens}
    tokenizer = GPT2Tokenizer(vocab=vocab, merges=_merges(header), add_bos_token=adds_bos, **roles)

    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.isolates_digits else []
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[splitting.pattern]), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.model.ignore_merges = splitting.keeps_words
    if header.get(f"{KEYS}normalizer.nfc", bool, splitting.composes):
        backend.normalizer = normalizers.NFC()
    return _keep_whole(tokenizer, tokens)


def _sentencepiece(header: Header, tokens: list[Token], roles: dict[str, Any]) -> Any:
    """Of Llama 2, Mistral and Gemma. The file has no merges: they follow from the scores."""
    from transformers import LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    _require(header, {"remove_extra_whitespaces": False, "precompiled_charsmap": [], "normalizer.nfc": False})
    tokens = without_fillers(tokens)
    if len({token.score for token in tokens if token.type == TokenType.NORMAL}) == 1:
        # It was converted from a tokenizer.json, which has no scores. The order of the tokens is that of the merges.
        tokens = [token._replace(score=-token.id) for token in tokens]
    # Converters respell Gemma's runs of spaces, and overwrite the top score that they had.
    tokens = [
        token._replace(text=token.text.replace(" ", "▁"), score=0.0)
        if token.type == TokenType.USER_DEFINED and token.text.isspace()
        else token
        for token in tokens
    ]
    vocab = {token.text: token.id for token in tokens}
    merges = generate_merges(vocab, {token.text: token.score for token in tokens})
    defaults = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    roles = roles | {name: text for name, text in defaults.items() if roles[name] is None and text in vocab}
    # A space goes before the first piece of text, or "always" also before each piece that follows a special token.
    scheme = header.get(f"{KEYS}metaspace.prepend_scheme", str, "first")
    adds_space = header.get(f"{KEYS}add_space_prefix", bool, scheme != "never")
    tokenizer = LlamaTokenizer(
        vocab=vocab, merges=merges, add_prefix_space=adds_space, legacy=scheme == "always", add_bos_token=True, **roles
    )
    return _keep_whole(tokenizer, tokens)


def _gemma4(header: Header, tokens: list[Token], roles: dict[str, Any]) -> Any:
    """The pieces of SentencePiece, with merges in place of its scores."""
    from transformers import GemmaTokenizer

    _require(header, {"add_space_prefix": False, "remove_extra_whitespaces": False, "normalizer.nfc": False})
    tokens = without_fillers(tokens)
    vocab = {token.text: token.id for token in tokens}
    roles = roles | {"unk_token": roles["unk_token"] or "<unk>", "mask_token": None}
    return _keep_whole(GemmaTokenizer(vocab=vocab, merges=_merges(header), add_bos_token=True, **roles), tokens)


def _merges(header: Header) -> Any:
    return [tuple(merge.split(" ")) for merge in header.get_list(f"{KEYS}merges", str)]


def _unigram(header: Header, tokens: list[Token], roles: dict[str, Any]) -> Any:
    """Of T5."""
    from transformers import T5Tokenizer

    _require(header, {"add_space_prefix": True, "remove_extra_whitespaces": True, "unknown_token_id": 2})
    _require(header, {"normalizer.nfc": False, "metaspace.prepend_scheme": "always"})
    own = without_fillers(tokens)
    # Converters write fillers in place of the sentinels, which count down.
    if len(tokens) - len(own) >= _T5_SENTINELS and not any(token.text == "<extra_id_0>" for token in own):
        sentinels = [f"<extra_id_{number}>" for number in reversed(range(_T5_SENTINELS))]
        own += [Token(index, text, TokenType.CONTROL, 0.0) for index, text in enumerate(sentinels, len(own))]
    # Its bytes are signed in some files.
    charsmap = bytes(byte & 255 for byte in header.get_list(f"{KEYS}precompiled_charsmap", int, []))
    tokenizer = T5Tokenizer(
        vocab=[(token.text, token.score) for token in own],
        _spm_precompiled_charsmap=charsmap or None,
        extra_ids=0,
        add_eos_token=True,
        **{name: text for name, text in roles.items() if text is not None},
    )
    return _keep_whole(tokenizer, own)


def _require(header: Header, served: Mapping[str, object]) -> None:
    for name, value in served.items():
        if (found := header.metadata.get(KEYS + name, value)) != value:
            raise _unknown(header, f"its {KEYS}{name} is {found!r:.40}, which is not served for its kind of tokenizer")


def _unknown(header: Header, reason: str) -> StartupError:
    return header.refusal(f"{reason}. Name the original model with --tokenizer")


# By tokenizer.ggml.model.
_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4, "t5": _unigram}
