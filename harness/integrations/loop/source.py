"""Reads from a script's source where a running frame stands, and which of its variables it will read again."""

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Step = tuple[Sequence[ast.stmt], int]  # a block, and the index of the statement in it that is running


@dataclass(frozen=True)
class Place:
    """A line of a function or of a module, with the statements that enclose it, outermost first."""

    scope: ast.AST
    steps: Sequence[_Step]
    line: int

    @property
    def statements(self) -> list[ast.stmt]:
        return [block[index] for block, index in self.steps]

    @property
    def for_statement(self) -> ast.For | None:
        """The `for` whose header this line is."""
        loops = (each for each in reversed(self.statements) if isinstance(each, ast.For))
        return next((each for each in loops if self.line <= (each.iter.end_lineno or 0)), None)

    @functools.cached_property
    def live_names(self) -> set[str]:
        """The variables that the code from here on may read before it assigns them. It errs towards too many."""
        names = _read_first([self.statements[-1]])
        for block, index in self.steps:
            repeats = isinstance(block[index], ast.For | ast.While)
            names |= _read_first(block[index + 1 :]) | _read_first([block[index]] if repeats else [])
            if isinstance(block[index], ast.Try):
                names = names.union(*map(_read_first, _blocks_of(block[index])))
        inner = (node for node in ast.walk(self.scope) if isinstance(node, _Function | ast.Lambda))
        return names.union(*(_read_from_outside(function) for function in inner if function is not self.scope))


def place_of(frame: FrameType) -> Place | None:
    """Return where the frame stands, or None if its source cannot be had."""
    return _place_at(frame.f_code, frame.f_lineno)


@functools.cache
def _place_at(code: CodeType, line: int) -> Place | None:
    scope: ast.AST = _tree_of(code.co_filename)
    block: Sequence[ast.stmt] = getattr(scope, "body", ())
    steps: list[_Step] = []
    while (index := next((i for i, each in enumerate(block) if _spans(each, line)), None)) is not None:
        statement = block[index]
        steps.append((block, index))
        if isinstance(statement, _Function):
            scope, steps = statement, []
        block = next((each for each in _blocks_of(statement) if any(_spans(inner, line) for inner in each)), ())
    return Place(scope, steps, line) if steps else None


@functools.cache
def _tree_of(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


@functools.cache
def assigned_globals(file: str) -> set[str]:
    """Return the module's variables that its functions assign."""
    return {name for node in ast.walk(_tree_of(file)) if isinstance(node, ast.Global) for name in node.names}


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def _blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    for _, value in ast.iter_fields(statement):
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            yield value
        elif isinstance(value, list):
            yield from (each.body for each in value if isinstance(each, ast.ExceptHandler | ast.match_case))


def _read_first(block: Iterable[ast.stmt]) -> set[str]:
    """Return the names that the block may read before it has surely assigned them."""
    read, assigned = set[str](), set[str]()
    for statement in block:
        read |= _read_first_in(statement) - assigned
        assigned |= _surely_assigned([statement])
    return read


def _read_first_in(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _Function):
        return set()
    blocks = list(_blocks_of(statement))
    header = [node for node in ast.iter_child_nodes(statement) if not isinstance(node, ast.stmt | ast.ExceptHandler)]
    read = set[str]().union(*map(_read_first, blocks)) - _names(header, ast.Store)
    updated = _names([statement.target], ast.Store) if isinstance(statement, ast.AugAssign) else set()
    return read.union(updated, *map(_read_in, header))


def _surely_assigned(block: Iterable[ast.stmt]) -> set[str]:
    assigned: set[str] = set()
    for statement in block:
        match statement:
            case ast.Assign(targets=targets):
                assigned |= _names(targets, ast.Store)
            case ast.AnnAssign(target=target, value=ast.expr()):
                assigned |= _names([target], ast.Store)
            case ast.With(body=body):
                assigned |= _surely_assigned(body)
            case ast.If(body=body, orelse=orelse):
                assigned |= _surely_assigned(body) & _surely_assigned(orelse)
    return assigned


def _read_from_outside(function: _Function | ast.Lambda) -> set[str]:
    nodes = list(ast.walk(function))
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    own = _names([function], ast.Store) | {node.arg for node in nodes if isinstance(node, ast.arg)}
    return shared | (_names([function], ast.Load) - own)


def _read_in(node: ast.AST) -> set[str]:
    """Return the names that an expression reads, without the variables of its comprehensions."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    read = set[str]().union(*map(_read_in, ast.iter_child_nodes(node)))
    if clauses := getattr(node, "generators", None):
        return (read - _names([each.target for each in clauses], ast.Store)) | _read_in(clauses[0].iter)
    return read


def _names(trees: Iterable[ast.AST], context: type) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}
