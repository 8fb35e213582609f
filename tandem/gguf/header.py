"""The metadata of a GGUF file and the places of its tensors, checked against the file."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from tandem.errors import StartupError, first_line
from tandem.gguf.names import parts_of

# The magic, the version, and the counts of tensors and of keys.
_OPENING = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")
_VERSIONS = (2, 3)
_LFS_POINTER = b"version https://git-lfs"
# Far above those of any model. They bound the time and the memory that a false count can cost in a large file.
_MAX_HEADER_BYTES = 64 * 2**20
_MAX_ENTRIES = 2**16
_REQUIRED: Any = object()


class StoredTensor(NamedTuple):
    file: Path
    offset: int
    type: GGMLQuantizationType
    # In torch's order.
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True, eq=False)
class Header:
    """Of a whole model, which may be split over several files."""

    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.refusal(f"its metadata lacks {key}")
            return default
        value = self.metadata[key]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.refusal(f"its {key} is {value!r:.60}, and must be of type {kind.__name__}")
        return kind(value)

    def get_list(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise self.refusal(f"its {key} must hold values of type {kind.__name__}")
        return values

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture", str))

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"{self.files[0]} cannot be served: {reason}")


def read_header(file: Path) -> Header:
    """`file` is the model's only file, or any of its parts."""
    given = _read_part(file)
    count = given.get("split.count", int, 0)
    if count <= 1:
        return given
    files = [file.with_name(name) for name in parts_of(file.name)]
    if len(files) != count:
        raise given.refusal(f"it is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf")
    parts = []
    for index, path in enumerate(files):
        if not path.is_file():
            raise given.refusal(f"its part {path.name} is missing")
        part = given if path == file else _read_part(path)
        place = part.get("split.no", int) + 1, part.get("split.count", int)
        if place != (index + 1, count):
            raise part.refusal(f"despite its name, it is part {place[0]} of {place[1]}")
        parts.append(part)
    whole = Header(files, parts[0].metadata, {name: each for part in parts for name, each in part.tensors.items()})
    stated, listed = whole.get("split.tensors.count", int), sum(len(part.tensors) for part in parts)
    if not stated == listed == len(whole.tensors):
        raise whole.refusal(
            f"it should have {stated} tensors, but its parts list {listed} ({len(whole.tensors)} names)"
        )
    return whole


def _read_part(file: Path) -> Header:
    try:
        _check_opening(file)
        reader = _Reader(file)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}") from error
    except (ValueError, KeyError) as error:
        raise StartupError(f"{file} is damaged: {first_line(error)}") from error
    # Nothing here refers to the reader, so its mapping of the file ends with it.
    return Header([file], metadata, reader.stored)


def _check_opening(file: Path) -> None:
    with file.open("rb") as stream:
        opening = stream.read(_OPENING.size)
    if opening.startswith(_LFS_POINTER):
        raise StartupError(f"{file} is a Git LFS pointer, not the model: fetch that with `git lfs pull`")
    if not opening.startswith(b"GGUF"):
        found = f"it begins with {opening[:4]!r}" if opening else "it is empty"
        raise StartupError(f"{file} is not a GGUF file: {found}. A model in any other format is named by its folder")
    if len(opening) < _OPENING.size:
        raise ValueError("it is truncated within its header")
    _, version, tensors, keys = _OPENING.unpack(opening)
    if int.from_bytes(opening[4:8], "big") in _VERSIONS:
        raise StartupError(f"{file} is big-endian; convert it with gguf-convert-endian")
    if version not in _VERSIONS:
        raise StartupError(f"{file} is in version {version} of GGUF; only versions 2 and 3 are read")
    if (tensors + keys) * _LENGTH.size > file.stat().st_size:
        raise ValueError(f"it is too short for the {tensors} tensors and {keys} keys that it claims")
    if max(tensors, keys) > _MAX_ENTRIES:
        raise ValueError(f"it claims {tensors} tensors and {keys} keys; at most {_MAX_ENTRIES} of each are read")


def _value(field: ReaderField) -> Any:
    value = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY]:
        return value.tolist()
    # The shortest decimal gives back the 0.6 that was written, and not 0.60000002.
    return float(str(value[0])) if field.types == [GGUFValueType.FLOAT32] else field.contents()


class _Reader(GGUFReader):
    """The package's own reader trusts every length, and takes many seconds over a vocabulary."""

    def __init__(self, file: Path) -> None:
        self._file, self._size = file, file.stat().st_size
        self.stored: dict[str, StoredTensor] = {}
        super().__init__(file)

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._check_end(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _check_end(self, end: int) -> None:
        if end > self._size:
            raise ValueError(f"its header runs past its end at byte {self._size}: it is truncated, or a count is wrong")
        if end > _MAX_HEADER_BYTES:
            raise ValueError(f"its header runs past the limit of {_MAX_HEADER_BYTES} bytes: a count may be wrong")

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """Reads an array as one part, rather than a part for each item."""
        if GGUFValueType(int(raw_type)) is not GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind is GGUFValueType.STRING:
            items, end = self._strings(start, count)
        elif kind is GGUFValueType.ARRAY:
            raise ValueError("its metadata has an array of arrays")
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[NDArray[Any], int]:
        data, strings = self.data.data, []
        for index in range(count):
            # Each string that is left has a length, which shows a false count at once.
            self._check_end(offset + (count - index) * _LENGTH.size)
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            self._check_end(offset)
            strings.append(str(data[start:offset], "utf-8"))
        return np.array(strings, dtype=object), offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """As llama.cpp does, requires each tensor to follow the last. That exposes a false type or shape."""
        expected = start = int(start_offs)
        before = "the header"
        for field in fields:
            tensor = self._described(field, start)
            if tensor.offset > max(expected, self._size):
                raise ValueError(f"{field.name} begins at byte {tensor.offset}, past the file's end at {self._size}")
            if tensor.offset != expected:
                raise ValueError(f"{field.name} is at byte {tensor.offset}, but {before} ends at byte {expected}")
            end = tensor.offset + tensor.size
            if end > self._size:
                raise ValueError(f"it is truncated: {field.name} ends at byte {end}, and the file at {self._size}")
            if self.stored.setdefault(field.name, tensor) is not tensor:
                raise ValueError(f"it has two tensors named {field.name}")
            expected, before = end + -end % int(self.alignment), field.name

    def _described(self, field: ReaderField, start: int) -> StoredTensor:
        sizes, (number,), (offset,) = (part.tolist() for part in field.parts[-3:])
        if number not in GGML_QUANT_SIZES:
            raise StartupError(f"{self._file} cannot be served: {field.name} has the unknown type {number}")
        kind, shape = GGMLQuantizationType(number), tuple(reversed(sizes))
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{field.name} has the shape {list(shape)[:4]}, which {kind.name} cannot hold")
        return StoredTensor(self._file, start + offset, kind, shape)
