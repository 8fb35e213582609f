"""The least work that a Llama-shaped model needs for a request."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import hf_hub_download


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    key_width: int
    intermediate: int
    vocabulary: int

    @classmethod
    def of(cls, model: str) -> Self:
        config = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
        hidden = config["hidden_size"]
        key_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        return cls(config["num_hidden_layers"], hidden, key_width, config["intermediate_size"], config["vocab_size"])

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.key_width + 3 * self.intermediate)

    @property
    def weights(self) -> int:
        """Those that every decoding step reads."""
        return self.layer_weights + self.vocabulary * self.hidden

    @property
    def cached_values(self) -> int:
        """The numbers in one token's keys and values."""
        return 2 * self.layers * self.key_width

    def operations(self, prompt_tokens: int, new_tokens: int) -> int:
        """Multiplications and additions. The last token is not fed back, and only new tokens need logits."""
        rows = prompt_tokens + new_tokens - 1
        attention = self.layers * self.hidden * rows * (rows + 1)
        return 2 * (rows * self.layer_weights + new_tokens * self.vocabulary * self.hidden + attention)
