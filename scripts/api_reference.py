"""Prints docs/api.md from a descriptor set that was compiled with --include_source_info."""

import sys
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb

INTRODUCTION = """\
# gRPC API

<!-- Generated from protos/ by `make stubs`. Edit the comments there. -->

The package is `tandem.v1`. Callers use [GenerationService](#generationservice).
[Other languages](languages.md) shows how to call it, and how to call an engine directly.
"""
FILE_ORDER = ["generation", "inputs", "config", "outputs", "embeddings", "engine"]
Place = tuple[int, ...]


class FileReference:
    def __init__(self, file: pb.FileDescriptorProto) -> None:
        self._file = file
        self._comments = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}

    def lines(self) -> Iterator[str]:
        file = self._file
        yield from (f"## {Path(file.name).name}", "", self._comment((file.SYNTAX_FIELD_NUMBER,)), "")
        for index, service in enumerate(file.service):
            yield from self._service(service, (file.SERVICE_FIELD_NUMBER, index))
        for index, message in enumerate(file.message_type):
            yield from self._message(message, (file.MESSAGE_TYPE_FIELD_NUMBER, index))
        for index, enum in enumerate(file.enum_type):
            yield from self._enum(enum, (file.ENUM_TYPE_FIELD_NUMBER, index))

    def _service(self, service: pb.ServiceDescriptorProto, place: Place) -> Iterator[str]:
        rows = [
            [
                f"`{method.name}`",
                "stream of " * method.client_streaming + _link(method.input_type),
                "stream of " * method.server_streaming + _link(method.output_type),
                self._comment((*place, service.METHOD_FIELD_NUMBER, index)),
            ]
            for index, method in enumerate(service.method)
        ]
        return self._section(service.name, place, ["Method", "Request", "Response", "Notes"], rows)

    def _message(self, message: pb.DescriptorProto, place: Place) -> Iterator[str]:
        rows = [
            [
                f"`{field.name}`",
                str(field.number),
                _field_type(field, message),
                self._comment((*place, message.FIELD_FIELD_NUMBER, index)),
            ]
            for index, field in enumerate(message.field)
        ]
        return self._section(message.name, place, ["Field", "Number", "Type", "Notes"], rows)

    def _enum(self, enum: pb.EnumDescriptorProto, place: Place) -> Iterator[str]:
        rows = [
            [f"`{value.name}`", str(value.number), self._comment((*place, enum.VALUE_FIELD_NUMBER, index))]
            for index, value in enumerate(enum.value)
        ]
        return self._section(enum.name, place, ["Value", "Number", "Notes"], rows)

    def _section(self, name: str, place: Place, header: list[str], rows: list[list[str]]) -> Iterator[str]:
        yield from (f"### {name}", "")
        if comment := self._comment(place):
            yield from (comment, "")
        if rows:
            yield from ("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])
        else:
            yield "No fields."
        yield ""

    def _comment(self, place: Place) -> str:
        return " ".join(self._comments.get(place, "").split()).replace("|", r"\|").replace("<", "&lt;")


def _field_type(field: pb.FieldDescriptorProto, message: pb.DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return "map of " + " to ".join(_field_type(part, entry) for part in entry.field)
    name = _link(field.type_name) if field.type_name else field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == field.LABEL_REPEATED:
        return f"repeated {name}"
    if field.proto3_optional:
        return f"optional {name}"
    return f"{name}, one of `{message.oneof_decl[field.oneof_index].name}`" if field.HasField("oneof_index") else name


def _link(type_name: str) -> str:
    package, _, name = type_name.rpartition(".")
    return f"[{name}](#{name.lower()})" if package == ".tandem.v1" else type_name.removeprefix(".")


def main() -> None:
    files = pb.FileDescriptorSet.FromString(Path(sys.argv[1]).read_bytes()).file
    rank = {name: index for index, name in enumerate(FILE_ORDER)}
    ordered = sorted(files, key=lambda file: rank.get(Path(file.name).stem, len(rank)))
    print("\n".join([INTRODUCTION, *(line for file in ordered for line in FileReference(file).lines())]).rstrip())


if __name__ == "__main__":
    main()
