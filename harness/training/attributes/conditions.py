"""Reads from the user's source which attributes are tested before a handle is opened or a cache is filled."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness.training.attributes.kinds import is_own

ANY_HOOK = "register_*_hook"  # stands in for an attribute's name
_ADDING = {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "copy_", "start"}
_JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)


class Conditions(NamedTuple):
    names: set[str]  # every attribute, variable and key in the tests
    first_time_names: set[str]  # those that are tested for being 0 or 1, as in `if self.steps == 0`
    writers: set[str]  # the functions that write the attribute, by themselves or through others


@functools.cache
def conditions_for(code: Any, attribute: str, is_held_within: bool = False) -> Conditions | None:
    """Return the tests under which a class or a function writes the attribute, or None if no such place is found.

    With `is_held_within`, a call of any of the attribute's methods counts as a write.
    """
    functions = _functions_of(code)
    statements = [(each.name, *found) for each in functions for found in _statements(each.body, [])]
    writers: set[str] = set()
    while True:  # A call of a method that writes is a write.
        writes = [each for each in statements if _writes(each[1], attribute, is_held_within, writers)]
        if writers == (writers := {name for name, _, _ in writes}):
            break
    if not writes:
        return None
    tests = [test for _, _, own in writes for test in own]
    names = {name for test in tests for name in _names_in(test)}
    names |= {name for each in functions if each.name in names for name in _names_in(each)}  # as a property's
    return Conditions(names, {name for test in tests for name in _first_time_names(test)}, writers)


@functools.cache
def read_on_first_use(code: Any, attribute: str) -> set[str]:
    """Return the attributes, variables and keys that are named where the attribute is filled on first use.

    That is in a cached property, or under a test for a miss whose own block writes what it tests.
    """
    functions = _functions_of(code)
    blocks: dict[ast.AST, list[ast.AST]] = {}
    for statement, tests in (found for each in functions for found in _statements(each.body, [])):
        for test in filter(_tests_for_a_miss, tests):
            blocks.setdefault(test, []).append(statement)
    names: set[str] = set()
    for test, statements in blocks.items():
        block = _with_the_functions_that_they_name(statements, functions)
        if attribute in (written := _written_in(block)) and written & _names_in(test):
            names.update(*map(_names_in, block))
    if isinstance(getattr(code, attribute, None), functools.cached_property):
        own: list[ast.AST] = [each for each in functions if each.name == attribute]
        names.update(*map(_names_in, _with_the_functions_that_they_name(own, functions)))
    return names


def _tests_for_a_miss(test: ast.AST) -> bool:
    """Tell `self.table is None` and `not self.is_loaded` from a comparison of values, as in `loss < self.best`."""
    operators = [operator for node in ast.walk(test) if isinstance(node, ast.Compare) for operator in node.ops]
    return all(isinstance(each, ast.Is | ast.IsNot | ast.In | ast.NotIn) for each in operators)


def _with_the_functions_that_they_name(trees: list[ast.AST], functions: list[ast.FunctionDef]) -> list[ast.AST]:
    found = list(trees)
    for tree in found:  # It grows meanwhile.
        names = _names_in(tree)
        found += [each for each in functions if each.name in names and each not in found]
    return found


def _written_in(trees: list[ast.AST]) -> set[str]:
    """Return the attributes and closure variables that are assigned, or that have something added to them."""
    written: set[str] = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            written |= _names_in(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING:
            written |= _names_in(node.func.value)
    return written - {"self"}


def _functions_of(code: Any) -> list[ast.FunctionDef]:
    trees = []
    for each in filter(is_own, code.__mro__ if isinstance(code, type) else [code]):
        try:
            trees.append(ast.parse(textwrap.dedent(inspect.getsource(each))))
        except (OSError, TypeError, SyntaxError):  # as in a notebook
            return []
    functions = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return [each for each in functions if each.name != "__init__"]


def _statements(body: Sequence[ast.stmt], tests: list[ast.AST]) -> Iterator[tuple[ast.AST, list[ast.AST]]]:
    """Yield each simple statement with the tests that decide whether it runs."""
    for statement in body:
        if isinstance(statement, ast.If | ast.While):
            yield from _statements([*statement.body, *statement.orelse], [*tests, statement.test])
            if isinstance(statement.body[-1], _JUMPS):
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
        if isinstance(getattr(node, "ctx", None), ast.Store) and attribute in _names_in(node):
            return True
        if isinstance(node, ast.Call) and isinstance(called := node.func, ast.Attribute):
            is_a_hook = attribute == ANY_HOOK and re.fullmatch(r"register\w*_hook", called.attr)
            adds = (is_held_within or called.attr in _ADDING) and attribute in _names_in(called.value)
            if is_a_hook or adds or (called.attr in writers and isinstance(called.value, ast.Name)):
                return True
    return False


def _is_a_placeholder(value: ast.AST | None) -> bool:
    """Return whether it is a literal such as `None` or `{}`, which is no handle."""
    return value is not None and not any(isinstance(node, ast.Name | ast.Lambda) for node in ast.walk(value))


def _names_in(tree: ast.AST) -> set[str]:
    fields = {ast.Attribute: "attr", ast.Name: "id", ast.Constant: "value"}
    names = (getattr(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields)
    return {name for name in names if isinstance(name, str)}


def _first_time_names(test: ast.AST) -> Iterator[str]:
    for node in ast.walk(test):
        match node:
            case ast.UnaryOp(ast.Not(), ast.Attribute(attr=name)):
                yield name
            case ast.Compare(ast.Attribute(attr=name), [ast.Eq()], [ast.Constant(0 | 1)]):
                yield name
