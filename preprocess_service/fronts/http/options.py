"""The fields that every dialect takes: each decoding option, under its own name and those that other APIs give it."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, create_model

from preprocess_service.fronts.http.bodies import Body, Count, Ignored, JsonObject, Many, described_as
from preprocess_service.fronts.http.translation import Translation, assign
from tandem.errors import FieldError
from tandem.options import codec
from tandem.options.keywords import CONSTRAINTS, FORMS, KEYWORDS, OPENAI_NAMES, PARTS, set_json_keyword
from tandem.options.table import ENTRIES
from tandem.security.keys import short_salt
from tandem.v1.config_pb2 import GenerationConfig
from tandem.values import shown

# By a body's name for it.
_KEYWORD_OF = {name: name for name in KEYWORDS} | OPENAI_NAMES
_KEYWORD_OF |= {"max_output_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "stop_sequences": "stop_strings"}
# They apply in place of the model's. Anthropic's are the same.
_OPENAI_DEFAULTS = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "top_k": 0}
_JSON_TYPES: dict[Any, Any] = {
    FORMS["bool"]: bool,
    FORMS["string"]: str,
    FORMS["double"]: float,
    FORMS["int32"]: int,
    FORMS["uint32"]: int,
    FORMS["TokenIds"]: int | list[int],
    FORMS["TokenSequences"]: list[list[int]],
    FORMS["DecayPenalty"]: tuple[int, float],
    FORMS["Strings"]: str | list[str],
    FORMS["EarlyStopping"]: bool | Literal["never"],
    CONSTRAINTS["choices"]: list[str],
}


def _option_field(name: str) -> Any:
    """The keyword's own form checks the value, as it does for every other caller."""
    keyword = _KEYWORD_OF.get(name, name)
    description = "A decoding option" if name == keyword else f"Sets {keyword}"
    if keyword in ENTRIES and (allowed := ENTRIES[keyword].range):
        description += f": {allowed.describe(with_largest=False)}"
    return Annotated[
        Any, described_as(_JSON_TYPES.get(KEYWORDS.get(keyword), Any), description=f"{description}.")
    ], None


if TYPE_CHECKING:
    _OptionFields = Body
else:
    _OptionFields = create_model(
        "Options", __base__=Body, **{name: _option_field(name) for name in [*PARTS, *_KEYWORD_OF]}
    )


class DecodingBody(_OptionFields):
    model: str = ""
    ignore_eos: bool = False

    def read_config(self, translation: Translation) -> None:
        config, values = translation.request.config, dict[str, Any]()
        # For each option, the field of the body that has set it.
        set_by: dict[str, str] = {}
        if self.ignore_eos:
            values["eos_token_id"], set_by["eos_token_id"] = (), "ignore_eos"
        # Beside the keywords for their parts, these are taken whole, as protobuf writes them in JSON.
        for name in self.model_fields_set & PARTS.keys():
            assign(config, name, getattr(self, name), name)
            set_by[name] = name
        values |= codec.read_config(config)
        if config.HasField("constraint") and values["constraint"] is None:
            raise FieldError("constraint", f"is empty; give one of {', '.join(CONSTRAINTS)}")
        for name, keyword in _KEYWORD_OF.items():
            if name not in self.model_fields_set:
                continue
            value = getattr(self, name)
            first = set_by.setdefault("constraint" if name in CONSTRAINTS else keyword, name)
            if first != name and (_KEYWORD_OF.get(first) != keyword or getattr(self, first) != value):
                raise FieldError(name, f"cannot be combined with {first}")
            try:
                set_json_keyword(values, keyword, _as_keyword_takes(name, value))
            except (TypeError, ValueError, OverflowError) as error:
                raise FieldError(name, str(error).removeprefix(f"{keyword} ")) from None
        config.CopyFrom(codec.write_config(values))
        translation.request.model = self.model
        translation.names |= {f"config.{option}": name for option, name in set_by.items()}


class GenerationBody(DecodingBody):
    stream: bool = False
    stop_token_ids: Many[Count] = Field([], description="They end the output, beside the model's own end tokens.")
    negative_prompt: str | None = None
    cache_salt: str | None = None
    truncate_to: Annotated[Count, Field(strict=False)] | None = None
    add_special_tokens: bool | None = None
    include_stop_string: bool = False
    keep_special_tokens: bool = False
    mm_processor_kwargs: JsonObject | None = None

    user: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None

    def read_options(self, defaults: GenerationConfig) -> Translation:
        """`defaults` are the model's."""
        self.read_config(translation := Translation())
        request = translation.request
        config, prompt = request.config, request.prompt
        if config.do_sample or not config.HasField("do_sample"):
            for name, value in _OPENAI_DEFAULTS.items():
                if not config.HasField(name):
                    setattr(config, name, value)
        if self.stop_token_ids:
            ends = (config if config.HasField("eos_token_id") else defaults).eos_token_id.ids
            config.eos_token_id.ids[:] = list(dict.fromkeys([*ends, *self.stop_token_ids]))
            translation.names["config.eos_token_id"] = "stop_token_ids"
        if self.negative_prompt is not None:
            request.negative_prompt.text = self.negative_prompt
            translation.names |= dict.fromkeys(("negative_prompt", "negative_inputs"), "negative_prompt")
        if self.cache_salt is not None:
            for each in (prompt,) if self.negative_prompt is None else (prompt, request.negative_prompt):
                each.cache_salt = short_salt(self.cache_salt)
        if self.truncate_to is not None:
            prompt.tokenization.truncate_to = self.truncate_to
        if self.add_special_tokens is not None:
            prompt.tokenization.add_special_tokens = self.add_special_tokens
        if self.mm_processor_kwargs is not None:
            prompt.mm_processor_kwargs = json.dumps(self.mm_processor_kwargs)
        request.output.include_stop_string = self.include_stop_string
        request.output.keep_special_tokens = self.keep_special_tokens
        return translation


class ConversationBody(GenerationBody):
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}

    def begin_chat(self, defaults: GenerationConfig, field: str) -> Translation:
        """`field` holds the conversation."""
        translation = self.read_options(defaults)
        translation.begin_chat(field)
        request = translation.request
        request.output.tool_call_fragments = self.stream
        request.prompt.chat.continue_final_message = self.continue_final_message
        if self.chat_template_kwargs:
            request.prompt.chat.template_kwargs = json.dumps(self.chat_template_kwargs)
        return translation


def require_one_output(translation: Translation, reason: str) -> None:
    """Also overrides a model whose own default is several."""
    config = translation.request.config
    if config.num_return_sequences > 1:
        raise FieldError(translation.names["config.num_return_sequences"], f"must be 1: {reason}")
    if not config.HasField("num_return_sequences"):
        config.num_return_sequences = 1


def _as_keyword_takes(name: str, value: Any) -> Any:
    """The few forms that only HTTP has."""
    if name == "logit_bias":
        if not isinstance(value, dict):
            raise TypeError(f"got {shown(value)}; must be an object of token ids and their biases")
        return [[token, bias] for token, bias in value.items()]
    if name == "seed" and type(value) is int:
        return value % 2**32
    if name == "top_k" and value == -1:
        return 0
    if name == "choices":
        return value if isinstance(value, list) else [value]
    if name == "early_stopping" and value in (0, 1):
        return bool(value)
    return json.dumps(value) if name in CONSTRAINTS and isinstance(value, dict) else value
