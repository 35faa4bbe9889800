"""Objects, modules, closures and dicts, each of whose keys is saved by itself."""

import contextlib
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from harness.training.attributes.kinds import Kind, attributes_of, excluded_by, is_own, kind_of, slots_of
from harness.training.attributes.nodes.base import (
    ABSENT,
    CONTENTS,
    HOOKS,
    RELEASED,
    Node,
    are_identical,
    are_same,
    assign,
    fill,
)
from harness.training.attributes.watch import MayHash, Watch, never
from trial_api._runtime import torch_internals

_MOST_KEYS_ADDED = 64  # A dict that has gained more is saved whole, which is quicker.
_MODULE_INTERNALS = vars(Module()).keys() - {"training"}


class KeyedNode(Node):
    """An object or a dict, each of whose keys is compared and saved by itself."""

    def _read(self) -> Mapping[Any, Any]:
        raise NotImplementedError

    def _ignores(self, key: Any) -> bool:
        return False

    def children(self) -> Iterable[tuple[Any, Any]]:
        return [(key, value) for key, value in list(self._read().items()) if not self._ignores(key)]

    def begin(self, bytes_allowed: float) -> int:
        self._reference = dict(self._read())
        self._seen = dict(self._reference)
        self._rebound: list[Any] = []
        self._has_moved = False
        # These values have no node, so a change within one counts as a change of its key.
        self._watches = {key: Watch(value) for key, value in self.children() if kind_of(value) is Kind.RUNNING}
        self._edited: list[Any] = []
        return 0

    def look(self) -> list[Any]:
        now, moved = dict(self._read()), []  # Another thread may be changing it.
        if not (are_identical(now.values(), self._seen.values()) and are_identical(now, self._seen)):
            before, self._seen, self._has_moved = self._seen, now, True
            moved, self._rebound = self._differing(before), self._differing(self._reference)
        if self._watches:
            earlier, self._edited = self._edited, self._edited_keys(never)
            moved += [key for key in self._edited if key not in earlier]
        return moved

    def _differing(self, other: Mapping[Any, Any]) -> list[Any]:
        now = self._seen
        keys = (key for key in {**other, **now} if not are_same(now.get(key, ABSENT), other.get(key, ABSENT)))
        return [key for key in keys if not self._ignores(key)]

    def _edited_keys(self, may_hash: MayHash) -> list[Any]:
        kept = (key for key in self._watches if self.get(key) is self._reference[key])
        return [key for key in kept if self._watches[key].has_changed(self.get(key), may_hash)]

    def changed(self, may_hash: MayHash) -> list[Any]:
        return self._rebound + (self._edited_keys(may_hash) if self._watches else [])

    def get(self, key: Any) -> Any:
        return self._read().get(key, ABSENT)

    def built(self, key: Any) -> Any:
        return self._reference.get(key, ABSENT)

    def revert(self, key: Any) -> None:
        if self.built(key) is not RELEASED:
            self.put(key, self.built(key))

    def rebase(self, key: Any) -> None:
        self._reference[key] = value = self.get(key)
        self._watches.pop(key, None)
        if kind_of(value) is not Kind.ATOM:
            self._watches[key] = Watch(value)
        self._rebound = self._differing(self._reference)

    def forget(self, released: set[int]) -> None:
        if self._has_moved:
            self._reference = {key: RELEASED if id(each) in released else each for key, each in self._reference.items()}


class ObjectNode(KeyedNode):
    def __init__(self, thing: Any, saved_elsewhere: Iterable[str] = ()) -> None:
        super().__init__(thing)
        self._excluded = excluded_by(thing).union(saved_elsewhere)
        self._is_a_librarys = not is_own(type(thing)) and not isinstance(thing, Module | types.SimpleNamespace)

    def _read(self) -> Mapping[Any, Any]:
        return attributes_of(self.thing)

    def _ignores(self, key: Any) -> bool:
        # The user cannot exclude a library's private cache.
        is_a_cache = self._is_a_librarys and str(key).startswith("_") and "cache" in str(key)
        return is_a_cache or key in self._excluded

    def put(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError("it is of another kind")
        if self._ignores(key):
            return
        if (slot := slots_of(type(self.thing)).get(key)) is not None:  # type: ignore[arg-type]
            with contextlib.suppress(AttributeError):  # It is absent already.
                if value is ABSENT:
                    slot.__delete__(self.thing)
                else:
                    slot.__set__(self.thing, value)
        else:
            assign(object.__getattribute__(self.thing, "__dict__"), key, value)


class ModuleNode(ObjectNode):
    def __init__(self, thing: Module, has_saved_weights: bool) -> None:
        super().__init__(thing)
        self._has_saved_weights = has_saved_weights
        self._is_lazy = isinstance(thing, LazyModuleMixin)  # It removes its own hooks, and their handles.
        self._hooks = [] if self._is_lazy else [table(thing) for table in torch_internals.module_hooks]
        self._children = torch_internals.own_children(thing)
        self._tensors = torch_internals.own_parameters(thing), torch_internals.own_buffers(thing)

    def _read(self) -> Mapping[Any, Any]:
        slots = {**vars(self.thing), **self._children, HOOKS: sum(map(len, self._hooks))}
        return slots if self._has_saved_weights else {**slots, **self._tensors[0], **self._tensors[1]}

    def children(self) -> Iterable[tuple[Any, Any]]:
        tensors = [each for table in self._tensors if self._has_saved_weights for each in table.items()]
        hooks = [hook for table in self._hooks for hook in table.values()]  # A copy of the module has them too.
        return [*super().children(), *tensors, *((f"hook {index}", hook) for index, hook in enumerate(hooks))]

    def hook_tables(self) -> list[dict[int, Any]]:
        return self._hooks

    def _ignores(self, key: Any) -> bool:
        if key == "training":
            return self._has_saved_weights
        is_a_view_of_the_weights = isinstance(self.thing, torch.nn.RNNBase) and str(key).startswith("_flat_weight")
        is_torchs = key in _MODULE_INTERNALS or (self._is_lazy and str(key).endswith("_hook"))
        return is_torchs or is_a_view_of_the_weights or key in self._excluded

    def changed(self, may_hash: MayHash) -> list[Any]:
        keys = super().changed(may_hash)
        if not self._has_saved_weights:
            return keys
        # A layer with weights is restored by its name, into the one that the optimizer was built on.
        return [key for key in keys if not any(map(_has_weights, (self.get(key), self.built(key))))]

    def put(self, key: Any, value: Any) -> None:
        if key is HOOKS or self._ignores(key):
            return
        tables = [table for table in (self._children, *self._tensors) if key in table]
        if isinstance(value, Module | torch.nn.Parameter):
            setattr(self.thing, key, value)
        elif tables:
            assign(tables[0], key, value)
        else:
            super().put(key, value)


def _has_weights(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or (isinstance(value, Module) and bool(value.state_dict()))


class ParameterNode(ObjectNode):
    """The attributes that the user has put on a parameter, as some optimizers do, and the count of its hooks."""

    def _read(self) -> Mapping[Any, Any]:
        return {**vars(self.thing), HOOKS: len(torch_internals.backward_hooks(self.thing) or ())}

    def hook_tables(self) -> list[dict[int, Any]]:
        return list(filter(None, [torch_internals.backward_hooks(self.thing)]))

    def _ignores(self, key: Any) -> bool:
        return str(key).startswith("_")


class SharedNumberNode(ObjectNode):
    """A number in memory that is shared with a loader's workers."""

    def _read(self) -> Mapping[Any, Any]:
        return {"value": self.thing.value}

    def put(self, key: Any, value: Any) -> None:
        self.thing.value = value


class ClosureNode(KeyedNode):
    """A function's variables: those of its closure, and any attributes that it has been given."""

    def _cells(self) -> dict[str, Any]:
        return dict(zip(self.thing.__code__.co_freevars, self.thing.__closure__ or (), strict=True))

    def _read(self) -> Mapping[Any, Any]:
        variables = {name: value for name, value in vars(self.thing).items() if not name.startswith("__")}
        for name, cell in self._cells().items():
            with contextlib.suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
        return variables

    def put(self, key: Any, value: Any) -> None:
        if key not in self._cells():
            assign(vars(self.thing), key, value)
        elif value is not ABSENT:
            self._cells()[key].cell_contents = value


class NamespaceNode(KeyedNode):
    """A module's or a class's variables. They belong to the process, so a change is noticed but not restored."""

    def __init__(self, thing: Any) -> None:
        super().__init__(thing)
        self._excluded = excluded_by(thing)

    def _read(self) -> Mapping[Any, Any]:
        variables: Mapping[str, Any] = vars(self.thing)
        return variables

    def _ignores(self, key: Any) -> bool:
        return str(key).startswith("__") or key in self._excluded

    def revert(self, key: Any) -> None:
        pass


class DictNode(KeyedNode):
    def _read(self) -> Mapping[Any, Any]:
        items: Mapping[Any, Any] = self.thing if type(self.thing) is dict else dict(self.thing.items())
        return items

    def _differing(self, other: Mapping[Any, Any]) -> list[Any]:
        has_grown = len(self._seen) > len(self._reference) + _MOST_KEYS_ADDED
        return [CONTENTS] if has_grown else super()._differing(other)

    def changed(self, may_hash: MayHash) -> list[Any]:
        """Return the whole contents unless the keys are those that were built, in their order, and then new ones."""
        if not self._has_moved:
            return super().changed(may_hash)
        built = [key for key, value in self._reference.items() if value is not ABSENT]
        is_extended = len(self._seen) >= len(built) and all(map(are_same, self._seen, built))
        return super().changed(may_hash) if is_extended and CONTENTS not in self._rebound else [CONTENTS]

    def get(self, key: Any) -> Any:
        return dict(self._read()) if key is CONTENTS else super().get(key)

    def built(self, key: Any) -> Any:
        return self._reference if key is CONTENTS else super().built(key)

    def put(self, key: Any, value: Any) -> None:
        if key is CONTENTS:
            fill(self.thing, value)
        else:
            assign(self.thing, key, value)

    def rebase(self, key: Any) -> None:
        if key is CONTENTS:
            self.begin(0)
        else:
            super().rebase(key)
