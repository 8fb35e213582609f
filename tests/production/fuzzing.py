"""Seeded changes to valid messages, made from the schema so that a new field is fuzzed too."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

INTEGERS = [0, 0, 1, 1, 2, 2, 3, 4, 5, 16, 17, 72, 255, 256, 330, 331, -1, -2, 10**6, 2**31 - 1, -(2**31), 2**62]
FLOATS = [
    0,
    0.3,
    0.5,
    0.9,
    1,
    1.5,
    2,
    -1,
    -3,
    1e-6,
    1e-46,
    1e-320,
    1e30,
    1e39,
    1e308,
    -1e308,
    math.inf,
    -math.inf,
    math.nan,
]
TEXTS = [
    *["", " ", "a", "the fox", "user", "assistant", "system", "tool", "ď🔥日本", "\x00", "a" * 2000, "<s>", "<image>"],
    *["{}", "[]", "null", "{", "[" * 2000, '{"a": 1e999}', '{"a": "\\ud800"}', '{"messages": 1}', "{{ x }}", "%s"],
    *['{"type": "integer"}', '{"$ref": "#"}', '{"enum": []}', "false", "(", "[a-z]+", "a{99999999}", 'start: "a"'],
    *['{"name": "f", "parameters": {"type": "object"}}', '{"type": "function", "function": 1}', "f", "en"],
    *['{"do_image_splitting": 3}', '{"size": {"longest_edge": 0}}', '{"fps": -1}', "diverse_beam", "start: start"],
]
_UNSIGNED = (Field.CPPTYPE_UINT32, Field.CPPTYPE_UINT64)
_WIDE = (Field.CPPTYPE_INT64, Field.CPPTYPE_UINT64)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([1, 1, 1, 4, 10**6])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


def _scalar(field, old, rng):
    if field.type == Field.TYPE_BYTES:
        return damaged(old, rng) if old else rng.randbytes(rng.choice([0, 1, 4, 288]))
    if field.type == Field.TYPE_STRING:
        return rng.choice(TEXTS)
    if field.type == Field.TYPE_BOOL:
        return rng.random() < 0.7
    if field.type == Field.TYPE_ENUM:
        return rng.choice([*field.enum_type.values_by_number, 99, -1])
    if field.type in (Field.TYPE_DOUBLE, Field.TYPE_FLOAT):
        return rng.choice(FLOATS)
    value = rng.choice(INTEGERS) if field.cpp_type in _WIDE else min(rng.choice(INTEGERS), 2**31 - 1)
    return abs(value) if field.cpp_type in _UNSIGNED else value


def mutate(message, rng):
    """Changes one field, at any depth, favouring the messages that are set."""
    present = [field for field, _ in message.ListFields() if field.message_type]
    # Another model's name ends a request before any other check, so it is tried seldom.
    fields = [field for field in message.DESCRIPTOR.fields if field.name != "model" or rng.random() < 0.2]
    choices = present if present and rng.random() < 0.7 else fields or list(message.DESCRIPTOR.fields)
    field = rng.choice(choices)
    value = getattr(message, field.name)
    if rng.random() < 0.05:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        mutate(value[rng.choice([*sorted(value), "other"])], rng)
    elif field.message_type and field.is_repeated:
        mutate(rng.choice(value) if value and rng.random() < 0.7 else value.add(), rng)
    elif field.message_type:
        value.SetInParent()
        mutate(value, rng)
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(field, value, rng))
    elif value and rng.random() < 0.5:
        value[rng.randrange(len(value))] = _scalar(field, None, rng)
    else:
        value.extend(_scalar(field, None, rng) for _ in range(rng.choice([1, 1, 2, 10])))


def variants(seeds, rng, count):
    """Serialized messages. One in ten is damaged as bytes too."""
    for _ in range(count):
        seed = rng.choice(seeds)
        message = type(seed)()
        message.CopyFrom(seed)
        for _ in range(rng.choice([1, 1, 2, 3, 5])):
            mutate(message, rng)
        data = message.SerializeToString(deterministic=True)
        yield message, damaged(data, rng) if rng.random() < 0.1 else data
