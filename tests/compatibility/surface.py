"""Describes what programs can rely on in whichever Tandem is importable, a release or today's.

A surface maps each name to its traits, which are short statements such as "takes timeout". It keeps an older one's
promises if it has all of that one's names and traits, and requires nothing new.
"""

import dataclasses
import dis
import enum
import importlib
import inspect
import json
import pkgutil
import tomllib
import typing
import urllib.error
import urllib.request
from pathlib import Path

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import tandem.v1
import tandem_client

PUBLIC_MODULES = ["tandem_client", "tandem_client.loadtest", "engine_service.api", "engine_service.diverse_beam"]
_REQUIRES = "requires "
_PLAIN = (type(None), bool, int, float, str, bytes, tuple, enum.Enum)
_PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__", "__aenter__", "__aexit__", "__aiter__", "__anext__"}
_CALL = {"max_tokens": 2, "ignore_eos": True}
_CHAT = _CALL | {"messages": [{"role": "user", "content": "the fox"}]}
# The method, path and body of a call to each route.
_ROUTES = [
    ("GET", "/v1/models", None),
    ("GET", "/v1/models/{model}", None),
    ("POST", "/v1/completions", _CALL | {"prompt": "the fox", "logprobs": 1}),
    ("POST", "/v1/chat/completions", _CHAT | {"logprobs": True, "top_logprobs": 1}),
    ("POST", "/v1/audio/transcriptions", {}),
]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def broken_promises(released, today):
    broken = []
    for name, traits in released.items():
        if name not in today:
            broken.append(f"{name} is gone")
            continue
        lost = [trait for trait in traits if trait not in today[name] and not trait.startswith(_REQUIRES)]
        demanded = [trait for trait in today[name] if trait not in traits and trait.startswith(_REQUIRES)]
        broken += [f"{name} has lost: {trait}" for trait in lost] + [f"{name} now {trait}" for trait in demanded]
    return broken


def _stub_modules(suffix):
    names = [module.name for module in pkgutil.iter_modules(tandem.v1.__path__, "tandem.v1.")]
    return [importlib.import_module(name) for name in names if name.endswith(suffix)]


def schema():
    files = [FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) for module in _stub_modules("_pb2")]
    return {name: traits for file in files for name, traits in describe_file(file)}


def describe_file(file):
    # Generated code has a module for each file, so a type cannot move to another.
    types = [f"has {each.name}" for each in (*file.message_type, *file.enum_type, *file.service)]
    yield file.name, [*types, *(f"{option.name}={value}" for option, value in file.options.ListFields())]
    yield from _types(file.package, file.message_type, file.enum_type)
    for service in file.service:
        for method in service.method:
            takes = "stream " * method.client_streaming + method.input_type
            returns = "stream " * method.server_streaming + method.output_type
            yield f"{file.package}.{service.name}/{method.name}", [f"takes {takes}", f"returns {returns}"]


def _types(scope, messages, enums):
    for each in enums:
        yield f"{scope}.{each.name}", [f"{value.name} = {value.number}" for value in each.value]
    for message in messages:
        yield f"{scope}.{message.name}", [_field(message, field) for field in message.field]
        yield from _types(f"{scope}.{message.name}", message.nested_type, message.enum_type)


def _field(message, field):
    if field.proto3_optional:
        label = "optional "
    elif field.HasField("oneof_index"):
        label = f"oneof {message.oneof_decl[field.oneof_index].name}: "
    else:
        label = "repeated " * (field.label == field.LABEL_REPEATED)
    kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return f"{label}{kind} {field.name} = {field.number}"


def python_names():
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in getattr(module, "__all__", None) or _defined_in(module):
            found.update(describe_value(f"{module.__name__}.{name}", getattr(module, name)))
    return found | {module.__name__: _defined_in(module) for module in _stub_modules("_pb2_grpc")}


def _defined_in(module):
    return [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]


def describe_value(name, value):
    if typing.is_typeddict(value):
        yield name, _keywords(value)
    elif isinstance(value, enum.EnumType):
        # Only a StrEnum's values are seen by callers.
        yield name, [f"{member.name}={member.value}" if isinstance(member, str) else member.name for member in value]
    elif inspect.isclass(value):
        yield from _class(name, value)
    else:
        yield name, _parameters(value) if inspect.isfunction(value) else []


def _class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__ == kind.__module__ or "." in base.__module__]
    ours = [base for base in ours if not base.__module__.startswith("collections")]
    attributes = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    methods = {}
    for base in reversed(ours):
        for member, value in vars(base).items():
            if isinstance(value, staticmethod | classmethod) or inspect.isfunction(value):
                methods[member] = value
            else:
                attributes.add(member)
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            attributes |= {step.argval for step in dis.get_instructions(constructor) if step.opname == "STORE_ATTR"}

    traits = [f"has {attribute}" for attribute in sorted(attributes) if not attribute.startswith("_")]
    traits += [f"is a {base.__name__}" for base in kind.__mro__[1:-1] if base.__module__ == "builtins"]
    if methods.keys() & {"__init__", "__new__"}:
        traits += _parameters(kind)
    yield name, traits
    for member, value in methods.items():
        if member in _PROTOCOLS or not member.startswith("_"):
            yield f"{name}.{member}", _parameters(getattr(kind, member), has_self=inspect.isfunction(value))


def _parameters(function, *, has_self=False):
    traits = ["is awaited"] * inspect.iscoroutinefunction(function)
    parameters = list(inspect.signature(function).parameters.values())[has_self:]
    for place, parameter in enumerate(parameters, 1):
        name, kind = parameter.name, parameter.kind
        if kind is parameter.VAR_KEYWORD:
            traits += _unpacked(parameter.annotation)
        elif kind is parameter.VAR_POSITIONAL:
            traits.append("takes *")
        else:
            traits.append(f"takes {name}")
            if kind is not parameter.KEYWORD_ONLY:
                traits.append(f"{name} is argument {place}")
            if parameter.default is parameter.empty:
                traits.append(_REQUIRES + name)
            else:
                traits.append(f"{name}={parameter.default!r}" if isinstance(parameter.default, _PLAIN) else f"{name}=")
    return traits


def _unpacked(annotation):
    if typing.get_origin(annotation) is not typing.Unpack:
        return ["takes **"]
    (keywords,) = typing.get_args(annotation)
    # A public one is described once, under its own name.
    return [f"takes **{keywords.__name__}"] if keywords.__name__ in tandem_client.__all__ else _keywords(keywords)


def _keywords(typed_dict):
    required = [_REQUIRES + name for name in sorted(typed_dict.__required_keys__)]
    return [f"takes {name}" for name in typed_dict.__annotations__] + required


def commands():
    project = tomllib.loads((Path(tandem.__file__).parents[1] / "pyproject.toml").read_text())
    package = project["project"]["scripts"]["tandem"].partition(":")[0]
    return dict(describe_commands(importlib.import_module(f"{package}.app").app))


def describe_commands(app):
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        labels = {each.name: f"argument {place}" for place, each in enumerate(arguments, 1)}
        hints, required = typing.get_type_hints(command.callback), []
        for parameter in command.params:
            traits = _flag(parameter, hints[parameter.name])
            spellings = [labels[parameter.name]] if parameter in arguments else parameter.opts
            yield from ((f"tandem {name} {spelling}", traits) for spelling in spellings)
            required += [_REQUIRES + spellings[0]] * parameter.required
        yield f"tandem {name}", required


def _values(hint):
    if isinstance(hint, enum.EnumType):
        return [member.value for member in hint]
    if parts := typing.get_args(hint):
        return [value for part in parts if part is not type(None) for value in _values(part)]
    return [getattr(hint, "__name__", hint)]


def _flag(parameter, hint):
    traits = [f"takes {value}" for value in _values(hint)]
    traits += [f"negated by {spelling}" for spelling in parameter.secondary_opts]
    traits += ["repeats"] * (parameter.multiple or parameter.nargs == -1)
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    traits += [f"reads {variable}" for variable in variables]
    if not parameter.required:
        traits.append(f"default {getattr(parameter.default, 'value', parameter.default)}")
    return traits


def routes(front):
    """`front` is a preprocessor with its `model`, `url` and `metrics_url`."""
    found = {}
    for method, path, body in _ROUTES:
        url = front.url.removesuffix("/v1") + path.format(model=front.model)
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
        try:
            response = _DIRECT.open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            found[f"{method} {path}"] = [f"status {response.status}", *sorted(set(_paths(json.load(response))))]
    return found


def _paths(value, path="answers "):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    # The keys of a completion's top_logprobs are tokens, not fields.
    elif isinstance(value, dict) and not path.endswith(".logprobs.top_logprobs[]"):
        for name, item in value.items():
            yield from _paths(item, f"{path}.{name}")
    else:
        yield path


def metrics(*urls):
    """Some labels appear only once a request has ended."""
    found = {}
    for url in urls:
        with _DIRECT.open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        for family in (family for family in families if family.name.startswith("tandem_")):
            labels = {label for sample in family.samples for label in sample.labels}
            found[family.name] = [f"is a {family.type}", *(f"has the label {label}" for label in sorted(labels))]
    return found
