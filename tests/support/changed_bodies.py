"""Seeded changes to a JSON body, for fuzzing the HTTP front."""

import copy
import json
import random

_ODD = [None, True, False, 0, 1, -1, 2, 0.5, 2**31, 2**64, 10**400, "INF", "", "a", "\0", "é\n", "auto", "none"]
_ODD += [
    [],
    [[]],
    [1],
    [None],
    ["a"],
    [[1], 2],
    {},
    {"type": []},
    {"type": "text"},
    {"a b": {"$ref": "#"}},
    {"type": "text", "text": "a"},
]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def changed(good, seed, names):
    """A copy with one change, which may be to add a field of one of those names."""
    chance, body = random.Random(seed), json.loads(json.dumps(good))
    parent, key = chance.choice(list(_places(body)))
    match chance.randrange(5):
        case 0:
            del parent[key]
        case 1:
            other, at = chance.choice(list(_places(body)))
            parent[key] = copy.deepcopy(other[at])
        case 2:
            body[chance.choice(sorted(names))] = chance.choice(_ODD)
        case _:
            parent[key] = chance.choice(_ODD)
    return body


def encoded(body):
    return json.dumps(body).replace('"INF"', "1e999").encode()
