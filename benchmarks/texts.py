"""Made-up English, so that every round has new prompts and no data set is needed."""

import random
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import random_models

# Ordinary English, for scoring.
PROSE = (Path(__file__).parent / "features" / "prose.txt").read_text()

_SUBJECTS = "farmer teacher doctor student captain musician engineer woman officer president manager driver"
_VERBS = "carried opened painted discovered delivered examined followed remembered described visited wanted finished"
_QUALITIES = "beautiful small yellow expensive important little famous strange wonderful simple different popular"
_OBJECTS = "picture window letter machine table garden newspaper building computer camera message bicycle"
_PLACES = "river station hospital market library mountain airport village university office city restaurant"
_TIMES = "in the morning,last summer,after dinner,on Sunday,before breakfast,yesterday,during the night,last week"


def sentence(rng: random.Random) -> str:
    who, did, quality, what, where = (
        rng.choice(words.split()) for words in (_SUBJECTS, _VERBS, _QUALITIES, _OBJECTS, _PLACES)
    )
    return f"The {who} {did} the {quality} {what} near the {where} {rng.choice(_TIMES.split(','))}."


def prompt(model: str, length: int, rng: random.Random, task: str = "") -> list[int]:
    """Exactly `length` ids, the tokenizer's own special tokens included."""
    # The number comes early, so that no two prompts share a first block of cache.
    text = f"{task}Report {rng.randrange(10**7, 10**8)}. " + " ".join(sentence(rng) for _ in range(length // 8))
    ids = encode(model, text, length)
    if len(ids) != length:
        raise ValueError(f"made a prompt of {len(ids)} tokens, not {length}")
    return ids


def encode(model: str, text: str, most_tokens: int = 2**20) -> list[int]:
    tokenizer = _tokenizer(model)
    tokenizer.enable_truncation(most_tokens)
    return list(tokenizer.encode(text).ids)


@cache
def _tokenizer(model: str) -> Tokenizer:
    source = random_models.TOKENIZER if model in random_models.CONFIGS else model
    return Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
