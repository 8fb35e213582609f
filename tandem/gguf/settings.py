"""Reads and checks the settings of a GGUF file's architecture."""

import math
from collections.abc import Iterable
from typing import Any

from tandem.errors import StartupError
from tandem.gguf.header import Header

# Of a config.json.
Values = dict[str, Any]

# At these values, a setting changes nothing.
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "reference",
}
# The first two tell only how the model was trained, unless YaRN reads them. Some converters write the last for Qwen2,
# whose layers are never parallel.
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "rope.scaling.original_context_length", "use_parallel_residual")


class Settings:
    """The keys under the architecture's name. It notes which have been read, so that none is ignored."""

    def __init__(self, header: Header) -> None:
        self.header, self._prefix = header, f"{header.architecture}."
        self._read = set(_WITHOUT_EFFECT)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        self._read.add(key)
        return self.header.get(self._prefix + key, kind, *default)

    def is_list(self, key: str) -> bool:
        return isinstance(self.header.metadata.get(self._prefix + key), list)

    def get_list(self, key: str, kind: type) -> list[Any]:
        self._read.add(key)
        return list(self.header.get_list(self._prefix + key, kind))

    def refusal(self, key: str, reason: str) -> StartupError:
        return self.header.refusal(f"its {self._prefix}{key} {reason}")

    def positive(self, key: str, kind: type = int, *default: Any) -> Any:
        value = self.get(key, kind, *default)
        if not 0 < value < math.inf:
            raise self.refusal(key, f"is {value}, and must be positive")
        return value

    def positive_or_off(self, key: str, kind: type, default: float = 0) -> Any:
        """Files write "off" as zero."""
        return self.positive(key, kind, default) if self.get(key, kind, default) else None

    def each_layer(self, key: str, kind: type, layers: int, *default: Any) -> list[Any]:
        """Files state one value for all layers, or a list."""
        if not self.is_list(key):
            return [self.get(key, kind, *default)] * layers
        if len(values := self.get_list(key, kind)) != layers:
            raise self.refusal(key, f"has {len(values)} values, for {layers} layers")
        return values

    def only(self, key: str, values: Iterable[int], layers: str) -> int:
        """Of the values that `key` has for some of the layers."""
        if len(distinct := set(values)) != 1 or min(distinct) < 1:
            raise self.refusal(key, f"must have one positive value for its {layers} layers, and has {sorted(distinct)}")
        return distinct.pop()

    def require(self, key: str, expected: float, reason: str) -> None:
        if (value := self.get(key, type(expected), expected)) != expected:
            raise self.refusal(key, f"is {value}, but {reason} {expected}")

    def layers(self, key: str = "block_count", tensor_prefix: str = "blk.", *default: int, spare: int = 0) -> int:
        """Less the last `spare` ones, which are not run, and whose tensors a file may lack."""
        names = (name.removeprefix(tensor_prefix) for name in self.header.tensors if name.startswith(tensor_prefix))
        stated, found = self.positive(key, int, *default), len({name.partition(".")[0] for name in names})
        if found not in (stated, stated - spare):
            raise self.refusal(key, f"is {stated}, but it has tensors for {found} layers")
        return int(stated - spare)

    def refuse_the_rest(self) -> None:
        for name, value in self.header.metadata.items():
            key = name.removeprefix(self._prefix)
            if key != name and key not in self._read and value != _NEUTRAL.get(key):
                raise self.header.refusal(f"it sets {name} to {value!r:.60}, which is not served")
