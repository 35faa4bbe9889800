"""Reads from the user's source which attributes are tested before a handle is opened or a cache is filled."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from harness.training.attributes.kinds import is_own

ANY_HOOK = "register_*_hook"  # stands in for an attribute's name
ADDING = {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "copy_", "start"}
JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)


class Conditions(NamedTuple):
    names: set[str]  # every attribute, variable and key in the tests
    first_time_names: set[str]  # those that are tested for being 0 or 1, as in `if self.steps == 0`
    writers: set[str]  # the functions that write the attribute, by themselves or through others


@functools.cache
def conditions_for(code: Any, attribute: str, is_held_within: bool = False) -> Conditions | None:
    """Return the tests under which a class or a function writes the attribute, or None if no such place is found.

    With `is_held_within`, a call of any of the attribute's methods counts as a write.
    """
    functions = functions_of(code)
    statements = [(each.name, *found) for each in functions for found in _statements(each.body, [])]
    writers: set[str] = set()
    while True:  # A call of a method that writes is a write.
        writes = [each for each in statements if _writes(each[1], attribute, is_held_within, writers)]
        if writers == (writers := {name for name, _, _ in writes}):
            break
    if not writes:
        return None
    tests = [test for _, _, own in writes for test in own]
    names = {name for test in tests for name in names_in(test)}
    names |= {name for each in functions if each.name in names for name in names_in(each)}  # as a property's
    return Conditions(names, {name for test in tests for name in _first_time_names(test)}, writers)


def source_of(code: Any) -> list[ast.Module]:
    """Return the user's own source of a function, or of a class and its bases."""
    own = filter(is_own, code.__mro__ if isinstance(code, type) else [code])
    try:
        return [ast.parse(textwrap.dedent(inspect.getsource(each))) for each in own]
    except (OSError, TypeError, SyntaxError):  # as in a notebook
        return []


def functions_of(code: Any) -> list[ast.FunctionDef]:
    functions = (node for tree in source_of(code) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return [each for each in functions if each.name != "__init__"]


def _statements(body: Sequence[ast.stmt], tests: list[ast.AST]) -> Iterator[tuple[ast.AST, list[ast.AST]]]:
    """Yield each simple statement with the tests that decide whether it runs."""
    for statement in body:
        if isinstance(statement, ast.If | ast.While):
            yield from _statements([*statement.body, *statement.orelse], [*tests, statement.test])
            if isinstance(statement.body[-1], JUMPS):
                tests = [*tests, statement.test]
        elif isinstance(statement, ast.Try):
            yield from _statements([*statement.body, *statement.orelse, *statement.finalbody], tests)
            for handler in statement.handlers:
                yield from _statements(handler.body, [*tests, *statement.body])
        elif isinstance(statement, ast.For | ast.With):
            yield from _statements(statement.body, tests)
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            inline = [node for node in ast.walk(statement) if isinstance(node, ast.IfExp | ast.BoolOp)]
            yield statement, [*tests, *inline]


def _writes(statement: ast.AST, attribute: str, is_held_within: bool, writers: set[str]) -> bool:
    if isinstance(statement, ast.Assign | ast.AnnAssign) and _is_a_placeholder(statement.value):
        return False
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store) and attribute in names_in(node):
            return True
        if isinstance(node, ast.Call) and isinstance(called := node.func, ast.Attribute):
            is_a_hook = attribute == ANY_HOOK and re.fullmatch(r"register\w*_hook", called.attr)
            adds = (is_held_within or called.attr in ADDING) and attribute in names_in(called.value)
            if is_a_hook or adds or (called.attr in writers and isinstance(called.value, ast.Name)):
                return True
    return False


def _is_a_placeholder(value: ast.AST | None) -> bool:
    """Return whether it is a literal such as `None` or `{}`, which is no handle."""
    return value is not None and not any(isinstance(node, ast.Name | ast.Lambda) for node in ast.walk(value))


def names_in(tree: ast.AST, except_for: Container[ast.AST] = ()) -> set[str]:
    fields = {ast.Attribute: "attr", ast.Name: "id", ast.Constant: "value"}
    nodes = (node for node in ast.walk(tree) if type(node) in fields and node not in except_for)
    names = (getattr(node, fields[type(node)]) for node in nodes)
    return {name for name in names if isinstance(name, str)}


def _first_time_names(test: ast.AST) -> Iterator[str]:
    for node in ast.walk(test):
        match node:
            case ast.UnaryOp(ast.Not(), ast.Attribute(attr=name)):
                yield name
            case ast.Compare(ast.Attribute(attr=name), [ast.Eq()], [ast.Constant(0 | 1)]):
                yield name
