"""Reads from the user's source what a class fills an attribute from, where it does so on first use."""

import ast
import functools
from collections.abc import Iterator, Sequence

from harness.training.attributes.conditions import ADDING, JUMPS, functions_of, names_in


@functools.cache
def read_on_first_use(cls: type, attribute: str) -> set[str]:
    """Return the attributes, variables and keys that are named where the attribute is filled.

    That is in a cached property, or in a branch that is taken on a miss and writes the attribute that it has tested.
    """
    functions, fillings = functions_of(cls), list[list[ast.AST]]()
    for test, branch in (found for each in functions for found in _branches_for_a_miss(each)):
        code = _with_the_methods_that_they_name(branch, functions)
        if attribute in (written := _attributes_written_in(code)) and written & names_in(test):
            fillings.append(code)
    if isinstance(getattr(cls, attribute, None), functools.cached_property):
        fillings.append(_with_the_methods_that_they_name([f for f in functions if f.name == attribute], functions))
    return {name for code in fillings for tree in code for name in names_in(tree)}


def _branches_for_a_miss(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    blocks = (getattr(node, field, None) for node in ast.walk(function) for field in ("body", "orelse"))
    for block in (each for each in blocks if isinstance(each, list)):
        for index, statement in enumerate(block):
            if isinstance(statement, ast.If) and (is_a_miss := _is_true_on_a_miss(statement.test)) is not None:
                after_a_return = block[index + 1 :] if isinstance(statement.body[-1], JUMPS) else []
                yield statement.test, statement.body if is_a_miss else statement.orelse or after_a_return


def _is_true_on_a_miss(test: ast.expr) -> bool | None:
    """Return None for a test of another kind, such as `loss < self.best`."""
    match test:
        case ast.Compare(ops=[ast.Is() | ast.NotIn()]) | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.Compare(ops=[ast.IsNot() | ast.In()]) | ast.Attribute() | ast.Call(func=ast.Name(id="hasattr")):
            return False
        case ast.BoolOp(values=values) if all(map(_is_true_on_a_miss, values)):
            return True
    return None


def _with_the_methods_that_they_name(trees: Sequence[ast.AST], methods: list[ast.FunctionDef]) -> list[ast.AST]:
    found = list(trees)
    for tree in found:  # It grows meanwhile.
        names = names_in(tree)
        found += [each for each in methods if each.name in names and each not in found]
    return found


def _attributes_written_in(trees: list[ast.AST]) -> set[str]:
    """Return the attributes that are assigned, or that have something put into them."""
    targets: list[ast.AST] = []
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Attribute(ctx=ast.Store()):
                targets.append(node)
            case ast.Subscript(value=holder, ctx=ast.Store()):
                targets.append(holder)
            case ast.Call(func=ast.Attribute(value=holder, attr=method)) if method in ADDING:
                targets.append(holder)
    return {node.attr for target in targets for node in ast.walk(target) if isinstance(node, ast.Attribute)}
