"""A model so small that its weights and its forward pass are next to nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from tests.support.tiny import VOCAB_SIZE, byte_level_tokenizer


@contextmanager
def empty_model(**sizes: int) -> Iterator[str]:
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(**{"vocab_size": VOCAB_SIZE} | shape | sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        byte_level_tokenizer().save_pretrained(folder)
        yield folder
