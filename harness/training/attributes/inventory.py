"""Lists the objects that a trial has built, each under a path that is the same in every process."""

import array
import inspect
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from harness.training.attributes.kinds import Kind, attributes_of, is_handle, is_of_the_runtime, is_own, kind_of
from harness.training.attributes.nodes.base import HOOKS, RELEASED, FrozenNode, Marker, Node
from harness.training.attributes.nodes.keyed import (
    ClosureNode,
    DictNode,
    ModuleNode,
    NamespaceNode,
    ObjectNode,
    ParameterNode,
    SharedNumberNode,
)
from harness.training.attributes.nodes.whole import CollectionNode, TensorNode, WatchedNode
from harness.training.attributes.watch import size_of

SAMPLER, DATASET, COLLATE, VALIDATION, GLOBALS = "sampler", "dataset", "collate_fn", "validation", "globals"
TRAINING_DATA = (SAMPLER, DATASET, COLLATE, GLOBALS)  # the roots from which the order and the records may draw
SCRIPTS_VARIABLES = "the variable"  # the name of the class whose attributes stand for a script's variables

IsClosed = Callable[[object], bool]
_Place = tuple[str, Any, Node | None, Any]  # an object's path, the object, its parent, and its key there
_MOST_NODES = 50_000  # for each root
_SHORT, _MOST_ITEMS = 64, 2000  # A container that exceeds both is watched as a whole, and its items get no nodes.
_MOST_BYTES_HASHED = 2 << 30  # Arrays past this may be files that are mapped into memory, so they are only sampled.


class Inventory:
    def __init__(
        self, roots: Mapping[str, object], saved_elsewhere: Iterable[object] = (), is_closed: IsClosed | None = None
    ) -> None:
        """An object belongs to the first root that reaches it. Of `saved_elsewhere`, only plain attributes count.

        An object that `is_closed` can be referred to, and is never looked into.
        """
        self._is_closed = is_closed
        self._roots = {name: thing for name, thing in roots.items() if thing is not None}
        self._saved_elsewhere = {id(thing): thing for thing in saved_elsewhere}
        self.too_large: set[str] = set()  # the roots that reach more objects than are listed
        self.nodes = list(self._walk())
        self._index()

    def _index(self) -> None:
        self.by_path = {node.path: node for node in self.nodes}
        self.by_id = {id(node.thing): node for node in reversed(self.nodes) if self.by_path[node.path] is node}
        compared = (node for node in self.nodes if type(node) not in (Node, FrozenNode, _Wrapper))
        self.compared = sorted(compared, key=lambda node: node.cost)  # A budget for hashing then goes furthest.

    def begin(self, hashes_large_values: bool = True) -> None:
        """Take the present values as those that were built."""
        allowed = _MOST_BYTES_HASHED if hashes_large_values else 0
        for node in self.compared:
            allowed -= node.begin(allowed)
        self._index()

    def generators(self) -> list[Node]:
        return [node for node in self.nodes if kind_of(node.thing) is Kind.GENERATOR]

    def lacks_objects_of(self, roots: Container[str]) -> bool:
        """Return whether the objects of these roots now hold one that is not listed."""
        children = (thing for node in self.nodes if node.root in roots for _, thing, _, _ in _children_of(node))
        return any(id(thing) not in self.by_id for thing in children)

    def release_dropped(self) -> None:
        """Forget the objects that no root reaches any more, so that their memory is freed."""
        reached = {id(node.thing) for node in self._walk()}
        dropped = {id(node.thing) for node in self.nodes} - reached
        if dropped and not self.too_large:
            for node in self.compared:
                node.forget(dropped)
            for node in self.nodes:
                if id(node.thing) in dropped:
                    node.thing = RELEASED
            self.nodes = [node for node in self.nodes if node.thing is not RELEASED]
            self._index()

    def _walk(self) -> Iterator[Node]:
        firsts = {id(thing): name for name, thing in reversed(self._roots.items())}
        seen: dict[int, object] = {}
        modules: deque[_Place] = deque()
        for root in (*self._roots, GLOBALS):
            pending: deque[_Place] = modules if root == GLOBALS else deque([(root, self._roots[root], None, None)])
            most = len(seen) + _MOST_NODES
            while pending and len(seen) < most:
                path, thing, _, _ = place = pending.popleft()
                if id(thing) in seen or firsts.get(id(thing), root) != root:
                    continue
                if issubclass(type(thing), types.ModuleType) and root != GLOBALS:
                    modules.append((path, thing, None, None))
                    continue
                seen[id(thing)] = thing
                yield from self._visit(place, root, pending)
            if pending:
                self.too_large.add(root)

    def _visit(self, place: _Place, root: str, pending: deque[_Place]) -> Iterator[Node]:
        path, thing, parent, key = place
        is_closed = self._is_closed is not None and self._is_closed(thing)
        for node in [Node(thing)] if is_closed else self._nodes_for(thing, root):
            node.root, node.parent, node.key = root, parent, key
            node.path = _path_of(node, path)
            yield node
            pending.extend(_children_of(node))
        if not is_closed:
            pending.extend((path, code, parent, key) for code in _code_behind(thing))

    def _nodes_for(self, thing: Any, root: str) -> list[Node]:
        is_saved = id(thing) in self._saved_elsewhere
        match kind := kind_of(thing):
            case Kind.ARRAY | Kind.TABLE:
                return _array_nodes(thing, is_watched=not is_saved and root != GLOBALS)
            case Kind.GENERATOR if is_saved and root not in TRAINING_DATA:
                return [Node(thing)]
            case Kind.GENERATOR:
                return [WatchedNode(thing)]
            case Kind.MAPPING | Kind.COLLECTION | Kind.FROZEN:
                has_attributes = kind is not Kind.FROZEN and is_own(type(thing)) and attributes_of(thing) is not thing
                container = Node(thing) if is_saved else _container_node(thing, root)
                return [container, _OwnAttributes(thing)] if has_attributes else [container]
            case Kind.OBJECT if issubclass(type(thing), Module):
                return [_Wrapper(thing) if _is_a_wrapper(thing) else ModuleNode(thing, is_saved)]
            case Kind.OBJECT if is_saved and hasattr(thing, "param_groups"):
                return [ObjectNode(thing, ("state", "param_groups"))]
        return [Node(thing) if is_saved else _other_node(thing)]


class _OwnAttributes(ObjectNode):
    """The attributes of a subclass of list or dict, beside the node for its items."""


class _Wrapper(Node):
    """A module whose attributes are those of TorchScript, `torch.compile` or a sharding library. It adds no step."""

    def children(self) -> Iterable[tuple[Any, Any]]:
        module = self.thing
        return [*module.named_children(), *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _is_a_wrapper(module: Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or is_of_the_runtime(
        inspect.getattr_static(type(module), "forward")
    )


def _array_nodes(thing: Any, is_watched: bool) -> list[Node]:
    if not isinstance(thing, torch.Tensor):
        return [WatchedNode(thing) if is_watched else Node(thing)]
    values = TensorNode(thing) if is_watched and not torch.nn.parameter.is_lazy(thing) else Node(thing)
    return [values, ParameterNode(thing)] if type(thing) is torch.nn.Parameter else [values]


def _container_node(thing: Any, root: str) -> Node:
    length = len(thing) if hasattr(type(thing), "__len__") else 0
    items = size_of(thing).items if length > _SHORT // 8 else 0
    # A shorter list of large items is data too. A dict's entries may each be something else.
    is_long = items > _MOST_ITEMS if length > _SHORT else items > _MOST_NODES and not isinstance(thing, dict)
    if kind_of(thing) is Kind.FROZEN:
        return Node(thing) if is_long else FrozenNode(thing)
    if is_long or isinstance(thing, bytearray | array.array):
        return Node(thing) if root == GLOBALS else WatchedNode(thing)
    return DictNode(thing) if isinstance(thing, dict) else CollectionNode(thing)


def _other_node(thing: Any) -> Node:
    match kind_of(thing):
        case Kind.FUNCTION if is_own(thing):
            return ClosureNode(thing)
        case Kind.SHARED_NUMBER:
            return SharedNumberNode(thing)
        case Kind.NAMESPACE if is_own(thing):
            return NamespaceNode(thing)
        case Kind.OBJECT if not is_handle(thing):
            return ObjectNode(thing)
    return Node(thing)


def _code_behind(thing: Any) -> list[Any]:
    """Return the user's classes and modules whose variables this object's code can reach."""
    if kind_of(thing) is Kind.OBJECT:
        return [cls for cls in type(thing).__mro__ if is_own(cls)]
    is_defined_in_a_module = issubclass(type(thing), type | types.FunctionType) and is_own(thing)
    return [sys.modules[thing.__module__]] if is_defined_in_a_module and thing.__module__ in sys.modules else []


def _path_of(node: Node, path: str) -> str:
    if issubclass(type(node.thing), types.ModuleType):
        return f"{GLOBALS}/{node.thing.__name__}"
    if issubclass(type(node.thing), type):
        return f"{node.root}:{node.thing.__module__}.{node.thing.__qualname__}"
    return f"{path}.__dict__" if isinstance(node, _OwnAttributes | ParameterNode) else path


def _needs_a_node(value: Any) -> bool:
    if type(value) is tuple and len(value) <= _SHORT:
        return any(kind_of(item) is not Kind.ATOM for item in value)
    return kind_of(value) not in (Kind.ATOM, Kind.RUNNING)


def _children_of(node: Node) -> Iterator[_Place]:
    children = [(key, value) for key, value in node.children() if _needs_a_node(value)]
    for index, (key, value) in enumerate(children):
        if kind_of(value) is Kind.NAMESPACE and not is_own(value):
            continue
        if isinstance(node, _Wrapper) and len(children) == 1 and isinstance(value, Module):
            step = ""
        elif isinstance(key, str) and not isinstance(node, DictNode):
            step = f".{key}"
        else:
            is_an_id = type(key) is int and key >= 1 << 32  # It is another in every process.
            step = f"[{key!r}]" if kind_of(key) is Kind.ATOM and not is_an_id else f"[#{index}]"
        yield node.path + step, value, node, key


def owner_of(node: Node) -> Node:
    """Return the nearest object, as opposed to a container, that is this node or holds it."""
    while node.parent is not None and not isinstance(node, ObjectNode | ClosureNode | NamespaceNode):
        node = node.parent
    return node


def ancestors_of(node: Node | None) -> Iterator[Node]:
    """Yield the node, and then each that holds it, up to its root."""
    while node is not None:
        yield node
        node = node.parent


def label_of(node: Node, key: Any) -> str:
    """Return what the user's code would call a value, such as `MyTrial.steps`."""
    owner = owner_of(node)
    is_code = isinstance(owner, ClosureNode | NamespaceNode)
    name = (owner.thing if is_code else type(owner.thing)).__name__ + node.path.removeprefix(owner.path)
    if key is HOOKS:
        name += "'s set of hooks"
    elif not isinstance(key, Marker) and not isinstance(node, DictNode):
        name += f".{key}"
    return re.sub(rf"^{SCRIPTS_VARIABLES}\.(__main__\.)?", f"{SCRIPTS_VARIABLES} ", name)
