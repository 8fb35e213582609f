"""Reads adapter_config.json, and refuses any setting whose effect is not served."""

import math
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError

from tandem.checkpoint import ADAPTER_CONFIG, Checkpoint
from tandem.errors import StartupError

# They bear on training alone, or on tensors that peft loads whatever they say.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "runtime_config"),
    *("layers_pattern", "fan_in_fan_out", "bias", "modules_to_tie", "target_modules_to_tie"),
    *("lora_dropout", "eva_config", "velora_config", "megatron_core", "qalora_group_size"),
    # These count only with their own `init_lora_weights`.
    *("corda_config", "astra_config", "lora_ga_config", "loftq_config"),
}
# The others change the base's weights too, so the adapter alone does not give the trained model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class Unservable(Exception):
    """Why an adapter cannot be served. It names no folder, as callers read it."""


class LoraSettings(BaseModel):
    """The defaults are peft's."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", "SEQ_CLS"] | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    modules_to_save: list[str] | None = None
    init_lora_weights: bool | str = True
    # These must agree with the tensors, so they add nothing to a digest, where their order would count.
    target_modules: list[str] | re.Pattern[str] | None = Field(None, exclude=True)
    exclude_modules: list[str] | re.Pattern[str] | None = Field(None, exclude=True)
    layers_to_transform: list[int] | int | None = Field(None, exclude=True)
    use_dora: bool | None = Field(None, exclude=True)
    lora_bias: bool | None = Field(None, exclude=True)
    ensure_weight_tying: bool | None = Field(None, exclude=True)

    def rank_of(self, module: str) -> int:
        return int(_matched(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _matched(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether the adapter has a copy of this module that is its own, and so is tied to no other."""
        return any(module.endswith(name) for name in self.modules_to_save or ())

    def setting_against(self, module: str) -> str | None:
        """The one for which peft would not adapt this module, if there is one."""
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _covers(self.exclude_modules, module):
            return "exclude_modules"
        if not targets or (isinstance(targets, re.Pattern) and targets.pattern.lower() == "all-linear"):
            return None
        if not _covers(targets, module):
            return "target_modules"
        # Layers do not narrow a pattern, or a module that is named in full.
        if isinstance(targets, re.Pattern) or module in targets or layers is None or layers == []:
            return None
        numbers = {int(part) for part in module.split(".") if part.isdecimal()}
        return None if numbers.intersection([layers] if isinstance(layers, int) else layers) else "layers_to_transform"


def _covers(choice: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(choice, re.Pattern):
        return bool(choice.fullmatch(module))
    return any(f".{module}".endswith(f".{name}") for name in choice)


def _matched(patterns: dict[re.Pattern[str], Any] | None, module: str, default: float) -> float:
    """The first pattern that covers the end of the name, from a dot on, counts."""
    found = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return float(next(found, default))


def read_settings(adapter: Checkpoint) -> LoraSettings:
    try:
        settings = LoraSettings.model_validate(adapter.read_json(ADAPTER_CONFIG))
    except OSError as error:
        raise Unservable(f"its {ADAPTER_CONFIG} cannot be read: {error.strerror}") from error
    except StartupError as error:
        raise Unservable(str(error).replace(str(adapter.folder / ADAPTER_CONFIG), f"its {ADAPTER_CONFIG}")) from error
    except ValidationError as error:
        fault = error.errors()[0]
        given = "not set" if fault["type"] == "missing" else repr(fault["input"])[:100]
        raise Unservable(f"its {fault['loc'][0]} is {given}: {fault['msg']}") from error
    for name, value in (settings.model_extra or {}).items():
        if value and name not in _WITHOUT_EFFECT:
            raise Unservable(f"it sets {name}, which is not served")
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise Unservable(
            f"its init_lora_weights is {settings.init_lora_weights!r}, which changes the base's weights or the method. "
            "Where peft can, convert it with save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    return settings
