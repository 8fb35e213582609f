"""The comparison itself: additions pass, and every kind of removal or change is named."""

from typing import Annotated

import pytest
import typer
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tests.compatibility import surface

FILE = """name: "a.proto" package: "a"
message_type { name: "M" oneof_decl { name: "kind" }
  field { name: "x" number: 1 type: TYPE_INT32 label: LABEL_OPTIONAL oneof_index: 0 } }
enum_type { name: "E" value { name: "ONE" number: 11 } }
service { name: "S" method { name: "Get" input_type: ".a.M" output_type: ".a.M" server_streaming: true } }"""


def broken(before, after):
    return surface.broken_promises(dict(before), dict(after))


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("field {", 'field { name: "y" number: 2 type: TYPE_BOOL } field {', False),
        ("value {", 'value { name: "TWO" number: 2 } value {', False),
        ('"x"', '"y"', True),
        ("number: 1 ", "number: 2 ", True),
        ("TYPE_INT32", "TYPE_INT64", True),
        (" oneof_index: 0", "", True),
        ("oneof_index: 0", "oneof_index: 0 proto3_optional: true", True),
        ("number: 11", "number: 12", True),
        ('"Get"', '"Fetch"', True),
        ("streaming: true", "streaming: false", True),
        ("a.proto", "b.proto", True),
    ],
)
def test_changes_to_a_schema(old, new, breaks):
    files = (text_format.Parse(text, FileDescriptorProto()) for text in (FILE, FILE.replace(old, new)))
    assert bool(broken(*map(surface.describe_file, files))) == breaks


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a=0, b=1, c=2, *, d=3: None, []),
        (lambda a: None, ["f has lost: takes b", "f has lost: b is argument 2", "f has lost: b=1"]),
        (lambda a, *, b=1: None, ["f has lost: b is argument 2"]),
        (lambda a, b=2: None, ["f has lost: b=1"]),
        (lambda a, b=1, *, c: None, ["f now requires c"]),
    ],
)
def test_changes_to_a_function(today, expected):
    assert broken(surface.describe_value("f", lambda a, b=1: None), surface.describe_value("f", today)) == expected


def test_changes_to_a_class():
    class Released:
        def __init__(self):
            self.kept = self.lost = self._private = 0

        def close(self): ...

    class Today:
        kept = property()

    found = broken(surface.describe_value("C", Released), surface.describe_value("C", Today))
    assert found == ["C has lost: has lost", "C.close is gone"]


def test_changes_to_a_command():
    def released(port: Annotated[int, typer.Option(envvar="PORT")] = 1, host: str = ""): ...

    def today(model: str, port: int = 2, new: str = ""): ...

    def described(command):
        app = typer.Typer()
        app.command("serve")(command)
        app.command("other")(lambda: None)
        return surface.describe_commands(app)

    assert broken(described(released), described(today)) == [
        "tandem serve --port has lost: reads PORT",
        "tandem serve --port has lost: default 1",
        "tandem serve --host is gone",
        "tandem serve now requires argument 1",
    ]
