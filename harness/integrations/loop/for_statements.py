"""Tells whether a resume would come back to the right turn of the script's `for` statement."""

import ast
import contextlib
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from harness.integrations.loop.source import place_of
from harness.integrations.loop.variables import locals_of, script_frames

_OURS = ("batches", "epochs", "steps")


def iterates_directly(ours: object, may_enumerate: bool) -> bool:
    """Return whether the script is taking the next item of `ours` in a `for` that keeps no count that we cannot set."""
    frames = script_frames()
    if not frames or any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames):
        return False
    place = place_of(frames[-1])
    if place is None or place.for_statement is None:
        return False
    expression = place.for_statement.iter
    while isinstance(expression, ast.Call) and expression.args and _only_passes_on(expression, may_enumerate):
        expression = expression.args[0]
    if isinstance(expression, ast.Call):
        return isinstance(expression.func, ast.Attribute) and expression.func.attr in _OURS
    return inside_progress_bars(_value_of(expression, frames[-1]), may_enumerate) is ours


def holds_a_result(frame: FrameType) -> bool:
    """Return whether the frame's statement has called something else before the call that is under way.

    That result, as in `log(validate(), train())`, is in no variable. A resume would compute it from later weights.
    """
    place, running = place_of(frame), inspect.getframeinfo(frame, context=0).positions
    if place is None or running is None or running.lineno is None:
        return False
    statement = place.statements[-1]
    header = [each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt)]
    if isinstance(statement, ast.Assign):  # Its targets are evaluated last.
        header = [statement.value]
    calls = (node for each in header for node in ast.walk(each) if isinstance(node, ast.Call))
    return any((call.end_lineno, call.end_col_offset) <= (running.lineno, running.col_offset or 0) for call in calls)


def is_left_on_purpose() -> bool:
    """Return whether the script is leaving its `for` by a `break` or a `return`, and not by an exception."""
    frames = script_frames()
    return bool(frames) and dis.opname[frames[-1].f_code.co_code[frames[-1].f_lasti]] in ("POP_TOP", "POP_ITER")


def can_be_passed_over() -> bool:
    """Return whether a `for` with no turns would go on just where the script is now leaving it for."""
    place = place_of(script_frames()[-1])
    loops = [each for each in place.statements if isinstance(each, ast.For)] if place else []
    if place is None or not loops or any(loop.orelse for loop in loops):
        return False
    may_return = any(isinstance(node, ast.Return) for node in ast.walk(loops[0]))
    return isinstance(place.statements[-1], ast.Break) or not may_return


def _only_passes_on(call: ast.Call, may_enumerate: bool) -> bool:
    name = ast.unparse(call.func).rpartition(".")[2]
    return "tqdm" in name or name == "track" or (may_enumerate and name == "enumerate")


def _value_of(expression: ast.expr, frame: FrameType) -> Any:
    match expression:
        case ast.Name(id=name):
            return (frame.f_globals | locals_of(frame)).get(name)
        case ast.Attribute(value=owner, attr=name):
            return getattr(_value_of(owner, frame), name, None)
    return None


def inside_progress_bars(iterable: Any, may_enumerate: bool = False) -> Any:
    """Return what is inside any progress bars, and perhaps inside `enumerate`."""
    while True:
        if type(iterable).__module__.startswith("tqdm"):
            iterable = iterable.iterable
        elif may_enumerate and type(iterable) is enumerate:
            iterable = iterable.__reduce__()[1][0]
        elif inspect.isgenerator(iterable) and iterable.gi_frame and iterable.gi_code.co_name == "__iter__":
            iterable = iterable.gi_frame.f_locals.get("self")
        else:
            return iterable


@contextlib.contextmanager
def enumerating_from(position: int, kind: type, modules: Iterable[str]) -> Iterator[None]:
    """Have `enumerate` in those modules count an object of that kind from the position, and not from 0."""

    def enumerate_from_there(iterable: Any, start: int = 0) -> Any:
        return enumerate(iterable, start + position if isinstance(inside_progress_bars(iterable), kind) else start)

    namespaces = (vars(sys.modules[name]) for name in set(modules) if name in sys.modules)
    free = [namespace for namespace in namespaces if "enumerate" not in namespace]
    for namespace in free:
        namespace["enumerate"] = enumerate_from_there
    try:
        yield
    finally:
        for namespace in free:
            del namespace["enumerate"]
