"""What the names of GGUF files say: their parts, and the tag of their quantization."""

import re
from collections.abc import Iterable

from tandem.errors import StartupError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?16|FP?32|(?:MX|NV)FP4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.I)
# Vision towers, llama.cpp's draft heads and calibration data, which lie beside the models.
_NO_MODEL = re.compile(r"mmproj|(?:^|/)(?:mtp|dflash|dspark|eagle3)-|imatrix\.gguf$", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all the parts, from that of any."""
    match = _PART.search(name)
    if match is None:
        return [name]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def tags_of(names: Iterable[str]) -> list[str]:
    """One for each model among these files. Models that share a tag go by their files' names."""
    models = _models(names)
    tags = [_tag(name) for name in models]
    return sorted(tag if tags.count(tag) == 1 else name for tag, name in zip(tags, models, strict=True))


def files_tagged(tag: str, names: list[str], place: str) -> list[str]:
    """`tag` may also be a file's name."""
    models = _models(names)
    named = [name for name in names if name.lower() == tag.lower() and _is_gguf(name)]
    found = named or [name for name in models if _tag(name).lower() == tag.lower()]
    if len(found) == 1:
        return parts_of(found[0])
    if found:
        raise StartupError(f"{place} has several files tagged {tag}; put one after the colon: {', '.join(found)}")
    if not models:
        raise StartupError(f"{place} has no GGUF files, so it takes no tag")
    raise StartupError(f"{place} has no GGUF file tagged {tag}; it has {', '.join(tags_of(names))}")


def _models(names: Iterable[str]) -> list[str]:
    """The first file of each. Of a model that is offered both whole and split, the whole."""
    first: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if _is_gguf(name) and not _NO_MODEL.search(name):
            first.setdefault(_PART.sub("", name), name)
    return sorted(first.values())


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _tag(name: str) -> str:
    tags = _TAG.findall(name)
    return str(tags[-1]).upper() if tags else name
