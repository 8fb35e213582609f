"""Translates llama.cpp's grammars into Lark. llguidance parses them; this mends where its translation differs."""

import json
import re

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, LiteralNode, RegexNode, RuleRefNode, resolve

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def gbnf_as_lark(text: str) -> str:
    """Raises ValueError."""
    try:
        rules = GrammarParser().parse(_ESCAPE.sub(_shortened, text.removeprefix("\ufeff")))
        if "root" not in rules:
            raise ValueError("has no rule named root")
        # Lark's names ignore case and hyphens, and it keeps `start` for itself.
        names = {name: f"rule{index}" for index, name in enumerate(rules)}
        for rule in rules.values():
            rule.name, rule.comment = names[rule.name], ""
            _mend(rule.alternatives, names)
        renamed = {rule.name: rule for rule in rules.values()}
        # With a start of its own, a root that is not recursive becomes one regex, which is exact and quick.
        renamed |= GrammarParser().parse(f"root ::= {names['root']}")
        resolve(renamed)
    except Exception as error:
        # The library raises bare exceptions.
        raise ValueError(str(error)) from error
    return "\n".join(map(str, renamed.values()))


def _mend(node: ASTNode, names: dict[str, str]) -> None:
    if isinstance(node, RuleRefNode):
        if node.name not in names:
            raise ValueError(f"uses the rule {node.name[:80]!r}, which it does not define")
        node.name = names[node.name]
    elif isinstance(node, LiteralNode):
        node.value = json.dumps(_ESCAPE.sub(_character, node.value), ensure_ascii=False)[1:-1]
    elif isinstance(node, RegexNode):
        # In a class, Rust reads && and ~~ as operators.
        node.rx = "(?s:.)" if node.rx == "." else re.sub("[&~]", r"\\\g<0>", node.rx)
    for child in node.children():
        _mend(child, names)


def _character(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)


def _shortened(escape: re.Match[str]) -> str:
    """The library drops the leading zeros of \\u and \\U, so it is given neither."""
    if len(escape[1]) == 1:
        return r"\x2d" if escape[1] == "-" else escape[0]
    character = _character(escape)
    return character if ord(character) > 0xFF else f"\\x{ord(character):02x}"
