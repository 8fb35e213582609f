"""Translates llama.cpp's grammars into Lark. llguidance parses them; this mends where its translation differs."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, LiteralNode, RegexNode, RuleNode, RuleRefNode

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
# In a class: one character, or a range of them.
_MEMBER = re.compile(r"(\\x..|\\.|.)(?:-(\\x..|\\.|.))?", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def gbnf_as_lark(text: str) -> str:
    """Raises ValueError."""
    try:
        rules = GrammarParser().parse(_ESCAPE.sub(_shortened, text.removeprefix("\ufeff")))
        if "root" not in rules:
            raise ValueError("has no rule named root")
        # Lark's names ignore hyphens, and it keeps `start` for itself. One in capitals is a regex, exact and quick.
        regular = _without_recursion(rules)
        names = {name: f"RULE{index}" if name in regular else f"rule{index}" for index, name in enumerate(rules)}
        lines = [f"start: {names['root']}"]
        for name, rule in rules.items():
            for node in _nodes(rule):
                _mend(node, names)
            lines.append(f"{names[name]}: {rule.alternatives.simplify().top_str()}")
    except Exception as error:
        # The library raises bare exceptions.
        raise ValueError(str(error)) from error
    return "\n".join(lines)


def _nodes(root: ASTNode) -> Iterator[ASTNode]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += node.children()


def _without_recursion(rules: dict[str, RuleNode]) -> set[str]:
    """The library's `resolve` finds these too, but passes over all the rules for each link of a chain of them."""
    uses = {name: [node.name for node in _nodes(rule) if isinstance(node, RuleRefNode)] for name, rule in rules.items()}
    order, found = TopologicalSorter(uses), set[str]()
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        order.done(*ready)
        found.update(ready)
    return found


def _mend(node: ASTNode, names: dict[str, str]) -> None:
    if isinstance(node, RuleRefNode):
        if node.name not in names:
            raise ValueError(f"uses the rule {node.name[:80]!r}, which it does not define")
        node.name = names[node.name]
    elif isinstance(node, LiteralNode):
        node.value = json.dumps(_ESCAPE.sub(_character, node.value), ensure_ascii=False)[1:-1]
    elif isinstance(node, RegexNode):
        node.rx = "(?s:.)" if node.rx == "." else _class(node.rx)


def _class(written: str) -> str:
    """Each character goes by its number, since Rust reads --, && and ~~ in a class as operators."""

    def numbered(member: re.Match[str]) -> str:
        return "-".join(f"\\x{{{ord(_ESCAPE.sub(_character, end)):x}}}" for end in member.groups() if end)

    opening = "[^" if written.startswith("[^") else "["
    return f"{opening}{_MEMBER.sub(numbered, written[len(opening) : -1])}]"


def _character(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)


def _shortened(escape: re.Match[str]) -> str:
    """The library drops the leading zeros of \\u and \\U, so it is given neither."""
    if len(escape[1]) == 1:
        return r"\x2d" if escape[1] == "-" else escape[0]
    character = _character(escape)
    return character if ord(character) > 0xFF else f"\\x{ord(character):02x}"
