"""Builds request messages from a call's arguments. Both clients share it, and it does no I/O of its own."""

import time
from collections.abc import Mapping
from typing import Any

from tandem.v1 import generation_pb2 as pb
from tandem.v1.inputs_pb2 import ProcessorInputs, Prompt
from tandem.values import is_array, to_float, to_int, to_str
from tandem_client.config import build_config, with_generation_config
from tandem_client.prompt_forms import PROMPT_KEYS, read_prompt, split_batch
from tandem_client.results import ModelInfo

_NEGATIVE_KEYS = {"negative_prompt_ids": "input_ids", "negative_prompt_attention_mask": "attention_mask"}
_ROW_KEYS = ("attention_mask", "position_ids", "token_type_ids")


class Deadline:
    """One limit for all the RPCs of a call."""

    def __init__(self, options: Mapping[str, Any], default: float | None) -> None:
        seconds = default if options.get("timeout") is None else to_float(options["timeout"], "timeout")
        if seconds is not None and not 0 < seconds < 10**8:
            raise ValueError(f"timeout must be a positive number of seconds, or None; got {seconds}")
        self._end = None if seconds is None else time.monotonic() + seconds

    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())


def build_request(prompt: Any, options: Mapping[str, Any], model: str | None) -> pb.GenerateRequest:
    """If `lacks_prompt` holds of the result, it still needs `start_from_bos`."""
    given = with_generation_config(options)
    given.pop("timeout", None)
    bos = given.pop("bos_token_id", None)
    request = pb.GenerateRequest(model=model, request_id=to_str(given.pop("request_id", ""), "request_id"))
    _choose_tools(request, given.pop("tool_choice", None), given.pop("parallel_tool_calls", None))
    keywords = {name: given.pop(name) for name in list(given) if name in PROMPT_KEYS}
    negative = given.pop("negative_prompt", None)
    negative_keywords = {key: given.pop(name) for name, key in _NEGATIVE_KEYS.items() if name in given}
    config, output = build_config(given)
    request.config.CopyFrom(config)
    request.output.CopyFrom(output)

    if isinstance(prompt, ProcessorInputs):
        if keywords:
            raise ValueError(f"{min(keywords)} does not go with inputs that are preprocessed already")
        request.inputs.CopyFrom(prompt)
    else:
        request.prompt.CopyFrom(read_prompt(prompt, keywords))
        if bos is not None and lacks_prompt(request):
            request.prompt.tokens.ids.append(to_int(bos, "bos_token_id"))

    if negative is not None and "input_ids" in negative_keywords:
        raise ValueError("Give one of negative_prompt and negative_prompt_ids")
    if isinstance(negative, ProcessorInputs) and not negative_keywords:
        request.negative_inputs.CopyFrom(negative)
    elif negative is not None or negative_keywords:
        request.negative_prompt.CopyFrom(read_prompt(negative, negative_keywords))
        # The salt keeps a caller's text out of others' caches, and a negative prompt is the caller's text too.
        if request.prompt.HasField("cache_salt") and not request.negative_prompt.HasField("cache_salt"):
            request.negative_prompt.cache_salt = request.prompt.cache_salt
    return request


def build_batch(prompts: Any, options: Mapping[str, Any], model: str | None) -> list[pb.GenerateRequest]:
    options = dict(options)
    if prompts is None and options.get("input_ids") is not None:
        prompts = options.pop("input_ids")
    members = split_batch(prompts)
    # What a tokenizer returns for a padded batch has a row for each prompt.
    rows = {key: options.pop(key) for key in _ROW_KEYS if _has_rows(options.get(key))}
    for key, values in rows.items():
        if len(values) != len(members):
            raise ValueError(f"{key} must have one row for each of the {len(members)} prompts; got {len(values)}")
    return [
        build_request(member, options | {key: values[index] for key, values in rows.items()}, model)
        for index, member in enumerate(members)
    ]


def build_preprocess(prompt: Any, options: Mapping[str, Any], model: str | None = None) -> pb.PreprocessRequest:
    keywords = {name: value for name, value in options.items() if name != "timeout"}
    return pb.PreprocessRequest(prompt=read_prompt(prompt, keywords), model=model)


def prompts_of(request: pb.GenerateRequest | pb.PreprocessRequest) -> list[Prompt]:
    if isinstance(request, pb.PreprocessRequest):
        return [request.prompt]
    return [request.prompt, request.negative_prompt]


def lacks_prompt(request: pb.GenerateRequest) -> bool:
    return request.HasField("prompt") and request.prompt.WhichOneof("kind") is None and not request.prompt.media


def start_from_bos(request: pb.GenerateRequest, info: ModelInfo) -> None:
    if info.bos_token_id is None:
        raise ValueError(f"{info.model} has no BOS token to start from; give a prompt or bos_token_id")
    request.prompt.tokens.ids.append(info.bos_token_id)


def _choose_tools(request: pb.GenerateRequest, choice: Any, parallel: Any) -> None:
    if choice in ("auto", "none", "required"):
        request.tool_choice.mode = f"TOOL_MODE_{choice.upper()}"  # type: ignore[assignment]
    elif choice is not None:
        request.tool_choice.name = to_str(choice, "tool_choice")
    if parallel is not None and not parallel:
        request.tool_choice.single_call = True


def _has_rows(value: Any) -> bool:
    if is_array(value):
        return len(value.shape) == 2
    return isinstance(value, list) and bool(value) and (isinstance(value[0], list) or is_array(value[0]))
