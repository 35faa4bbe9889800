"""Reads from the user's source what a class fills an attribute from, where it does so on first use."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.training.attributes.conditions import ADDING, JUMPS, functions_of, names_in, source_of
from harness.training.attributes.kinds import attributes_of, is_own


@functools.cache
def read_on_first_use(cls: type, attribute: str) -> set[str]:
    """Return the attributes, variables and keys that are named where the attribute is filled.

    That is in a cached property, or in a branch that is taken on a miss and writes the attribute that it has tested.
    The local variables and the user's own functions that it names are followed.
    """
    methods, filling = functions_of(cls), list[ast.AST]()
    for method in methods:
        for test, branch in _branches_for_a_miss(method):
            written = _attributes_written_in(_with_the_methods_that_they_name(branch, methods))
            if attribute in written and written & names_in(test):
                filling += _with_the_locals_that_it_names(branch, method)
    if isinstance(getattr(cls, attribute, None), functools.cached_property):
        filling += [each for each in methods if each.name == attribute]
    return _names_through_helpers(_with_the_methods_that_they_name(filling, methods), globals_of(cls), set())


def globals_of(cls: type) -> dict[str, Any]:
    """Return the variables of the user's modules that define the class and its bases."""
    modules = (sys.modules.get(base.__module__) for base in reversed(cls.__mro__) if is_own(base))
    return {name: value for module in modules for name, value in attributes_of(module).items()}


def _with_the_locals_that_it_names(branch: list[ast.stmt], method: ast.FunctionDef) -> list[ast.AST]:
    """Add their assignments. A local that comes from an argument, such as a batch's loss, is no setting."""
    from_arguments = {each.arg for each in method.args.args[1:]}
    assignments = []
    for node in sorted((each for each in ast.walk(method) if isinstance(each, ast.Assign)), key=lambda n: n.lineno):
        stored = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        if names_in(node.value) & from_arguments:
            from_arguments |= stored
        elif node.lineno < branch[0].lineno:
            assignments.append((stored, node.value))
    found = list[ast.AST](branch)
    for stored, value in reversed(assignments):
        if any(stored & names_in(each) for each in found):
            found.append(value)
    return found


def _names_through_helpers(trees: Sequence[ast.AST], variables: Mapping[str, Any], seen: set[object]) -> set[str]:
    """Return the names of values in the code, and in the user's functions and constructors that it names."""
    called = {node.func for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)}
    values = {name for tree in trees for name in names_in(tree, except_for=called)}  # `.eval()` is not `data.eval`.
    names = {name for tree in trees for name in names_in(tree)}
    named = [variables.get(name) for name in names]
    named += [vars(each).get(name) for each in named if inspect.ismodule(each) and is_own(each) for name in names]
    for each in filter(callable, named):
        helper = inspect.unwrap(inspect.getattr_static(each, "__init__") if isinstance(each, type) else each)
        if inspect.isfunction(helper) and helper not in seen:
            seen.add(helper)
            values |= _names_through_helpers(source_of(helper), helper.__globals__, seen)
    return values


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
