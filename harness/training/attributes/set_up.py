"""Decides which changes are a process's own set-up, which the next process has to do again.

A handle cannot be saved. To save the flag that says it is open would leave the next process without one, so that flag
is left out too. It changes when the handle first appears and never without it, and the code tests it before opening.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

from torch.nn import Module

from harness.training.attributes.conditions import ANY_HOOK, Conditions, conditions_for
from harness.training.attributes.inventory import DATASET, GLOBALS, VALIDATION, ancestors_of, label_of, owner_of
from harness.training.attributes.kinds import Kind, holds_resource, is_own, kind_of
from harness.training.attributes.nodes.base import ABSENT, HOOKS, Node
from harness.training.attributes.nodes.keyed import ClosureNode, KeyedNode, NamespaceNode, ObjectNode
from harness.training.attributes.packing import Unsavable
from harness.training.attributes.watch import size_of

COUNTS_AND_GUARDS = "a handle is opened only while it is 0"
UNGUARDED_HOOKS = "hooks are code, and no flag or handle would have them added again"
SPOIL_A_RESUME = (COUNTS_AND_GUARDS, UNGUARDED_HOOKS)
_CACHE_BYTES, _CACHE_ARRAYS, _CACHE_ITEMS = 4 << 20, 256, 100_000
_TRAINS, _VALIDATES = ("train_batch", "training_step", "forward"), re.compile("valid|eval|test")


@dataclass(frozen=True)
class Entry:
    """One key of one object."""

    node: Node
    key: Any

    @property
    def name(self) -> str:
        """Return a name that is the same in every process."""
        return f"{self.node.path}/{self.key if kind_of(self.key) is Kind.ATOM else type(self.key).__name__}"

    @property
    def label(self) -> str:
        return label_of(self.node, self.key)

    @property
    def value(self) -> Any:
        return self.node.get(self.key)

    @property
    def built(self) -> Any:
        return self.node.built(self.key) if isinstance(self.node, KeyedNode) else ABSENT


def is_lost_state(fault: Unsavable, holds_tensors: bool) -> bool:
    """Return whether what cannot be saved is progress that training has made, as opposed to a handle."""
    culprit = fault.value
    if isinstance(culprit, type):
        return is_own(culprit)  # The object's class is defined inside a function.
    is_an_iterator = issubclass(type(culprit), Iterator) and not holds_resource(culprit, levels=0)
    return is_an_iterator or (culprit is not None and holds_tensors)


class SetUp:
    def __init__(self, fault_in: Callable[[Any], Unsavable | None]) -> None:
        self._fault_in = fault_in
        self._guards: set[str] = set()
        self._counters: set[str] = set()  # the guards that also count, so that leaving them out loses state
        self._handles: set[str] = set()  # with those whose guards an earlier process has found
        self._unguarded_hooks: set[str] = set()
        self._moves_alone: set[str] = set()
        self._filled_by_reading: set[str] = set()
        self.caches: set[str] = set()  # the paths of the objects that hold one
        self.filled_by_validating: set[str] = set()

    def note(self, moved: list[Entry]) -> None:
        """Learn from the entries that have changed since the last look."""
        handles = [entry for entry in moved if self._is_a_handle(entry)]
        new = [entry for entry in handles if entry.name not in self._handles]
        self._handles.update(entry.name for entry in new)
        guards = len(self._guards) + len(self._counters)
        for entry in (entry for entry in moved if entry.name not in self._handles):
            if any(_is_a_first_time_counter(entry, handle) for handle in new):
                self._counters.add(entry.name)
            elif not any(_may_guard(entry, handle) for handle in handles):
                self._moves_alone.add(entry.name)
                self._guards.discard(entry.name)
            elif entry.name not in self._moves_alone and any(_may_guard(entry, handle) for handle in new):
                self._guards.add(entry.name)
        if all(entry.key is HOOKS for entry in new) and guards == len(self._guards) + len(self._counters):
            self._unguarded_hooks.update(entry.name for entry in new)

    def _is_a_handle(self, entry: Entry) -> bool:
        if entry.key is HOOKS or entry.name in self._handles:
            return True
        if isinstance(entry.node, NamespaceNode):
            return kind_of(entry.value) is not Kind.ATOM
        value = entry.value
        return value is not ABSENT and not _is_large(value) and self._fault_in(value) is not None

    def note_reading(self, changed: Iterable[Entry]) -> None:
        """Learn which entries a dataset changes by itself, as it is read."""
        self._filled_by_reading.update(
            place_of(each) for each in changed if kind_of(each.node.thing) is not Kind.GENERATOR
        )

    def note_validation(self, changed: list[Entry]) -> None:
        """Learn what a validation has loaded on first use."""
        filled = [each for each in changed if _may_hold_data(each) and _is_only_validations(each)]
        self.filled_by_validating.update(place_of(each) for each in filled if _is_filled_on_a_miss(each, filled))

    def left_out(self, changed: list[Entry]) -> dict[Entry, str]:
        """Return those of the changed entries that are set-up, each with the reason."""
        filled = {entry for entry in changed if place_of(entry) in self._filled_by_reading}
        tested = set()
        for entry in filled:
            if _is_large(_holder_of(entry)) and (names := _tests_before_filling(entry, filled)) is not None:
                self.caches.add(owner_of(entry.node).path)
                tested |= names
        reasons = {}
        for entry in changed:
            # A cache comes with its records of what it holds. A number is one only if it is tested.
            is_a_record = entry in filled and (type(entry.value) not in (int, float) or attribute_of(entry) in tested)
            if entry.key is HOOKS:
                reasons[entry] = UNGUARDED_HOOKS if entry.name in self._unguarded_hooks else "hooks are code"
            elif is_a_record and owner_of(entry.node).path in self.caches:
                reasons[entry] = "it is taken for a cache"
            elif self._counters and entry.name in self._counters and entry.value not in (0, 1):
                reasons[entry] = COUNTS_AND_GUARDS
            elif (self._guards or self._counters) and (entry.name in self._guards or entry.name in self._counters):
                reasons[entry] = "it guards what is not saved"
        return reasons

    def state_dict(self, is_secret: Callable[[str], bool]) -> dict[str, list[str]]:
        known = {"handles": self._handles, "guards": self._guards, "counters": self._counters, "caches": self.caches}
        known["validation_caches"] = self.filled_by_validating
        return {key: sorted(filterfalse(is_secret, names)) for key, names in known.items() if names}

    def load_state_dict(self, state: Mapping[str, list[str]]) -> None:
        self._handles, self._guards = set(state.get("handles", ())), set(state.get("guards", ()))
        self._counters, self.caches = set(state.get("counters", ())), set(state.get("caches", ()))
        self.filled_by_validating = set(state.get("validation_caches", ()))


def attribute_of(entry: Entry, owner: Node | None = None) -> str:
    """Return the attribute through which the owner, by default the nearest, holds the entry."""
    owner, key = owner or owner_of(entry.node), entry.key
    for node in ancestors_of(entry.node):
        if node is owner:
            break
        key = node.key
    return str(key)


def _conditions(owner: Node, entry: Entry) -> Conditions | None:
    """Return the tests under which the owner's code writes the entry."""
    code: Any = owner.thing if isinstance(owner, ClosureNode) else type(owner.thing)
    if entry.key is HOOKS:
        return conditions_for(code, ANY_HOOK)
    if owner not in ancestors_of(entry.node):
        return None
    return conditions_for(code, attribute_of(entry, owner), is_held_within=owner_of(entry.node) is not owner)


def _may_guard(flag: Entry, handle: Entry) -> bool:
    """Without the source, take any boolean for a guard. A dataset may also remember its open file by a number."""
    if not _can_reach(flag, handle):
        return False
    owner = owner_of(flag.node)
    if (conditions := _conditions(owner, handle)) is not None:
        return attribute_of(flag) in conditions.names and kind_of(flag.value) is not Kind.ARRAY
    is_indexed = flag.node.root in (DATASET, VALIDATION) and not isinstance(owner.thing, Iterable)
    return type(flag.value) is bool or (is_indexed and type(flag.value) in (int, str))


def _is_a_first_time_counter(counter: Entry, handle: Entry) -> bool:
    is_a_counter = type(counter.value) is type(counter.built) is int and counter.built == 0
    conditions = _conditions(owner_of(counter.node), handle) if is_a_counter and _can_reach(counter, handle) else None
    return conditions is not None and attribute_of(counter) in conditions.first_time_names


def _tests_before_filling(entry: Entry, filled: Iterable[Entry]) -> set[str] | None:
    """Return what is tested before a cache is filled, or None if it is filled whatever it holds, and so is state."""
    conditions = _conditions(owner_of(entry.node), entry)
    if conditions is None:
        return set()
    return conditions.names if conditions.names.intersection(map(attribute_of, filled)) else None


def _may_hold_data(entry: Entry) -> bool:
    """Return False for a number, such as the best loss so far, and for a generator."""
    value = entry.value
    is_a_number = type(value) in (int, float) or getattr(value, "shape", None) == ()
    return not is_a_number and kind_of(entry.node.thing) is not Kind.GENERATOR


def _is_only_validations(entry: Entry) -> bool:
    """Return False for what training would have made as well, had no validation come before it.

    A layer may initialize itself from its first batch in any method, so there the method's name has to tell.
    """
    owner = owner_of(entry.node)
    writers = conditions.writers if (conditions := _conditions(owner, entry)) else set()
    is_named_so = not isinstance(owner.thing, Module) or any(map(_VALIDATES.search, writers))
    return is_named_so and writers.isdisjoint(_TRAINS)


def _is_filled_on_a_miss(entry: Entry, filled: Iterable[Entry]) -> bool:
    owner, tested = owner_of(entry.node), _tests_before_filling(entry, filled)
    is_a_property = isinstance(getattr(type(owner.thing), attribute_of(entry), None), functools.cached_property)
    is_a_flag = type(entry.value) is bool and any(
        attribute_of(entry) in (_tests_before_filling(each, filled) or ()) for each in filled
    )
    return bool(tested) or is_a_property or is_a_flag


def _can_reach(flag: Entry, handle: Entry) -> bool:
    """Return whether the flag's owner holds the handle. The trial and its callbacks also set up hooks and globals."""
    owner = owner_of(flag.node)
    is_public = handle.key is HOOKS or handle.node.root == GLOBALS or isinstance(handle.node, NamespaceNode)
    drives_the_trial = owner.parent is None and owner.root.startswith(("trial", "callbacks/"))
    return owner in ancestors_of(handle.node) or (is_public and drives_the_trial)


def place_of(entry: Entry) -> str:
    """Return the name of an object's attribute, or of a whole container, whose later keys are not known yet."""
    return entry.name if isinstance(entry.node, ObjectNode) else entry.node.path


def _holder_of(entry: Entry) -> Any:
    return entry.value if isinstance(entry.node, ObjectNode) else entry.node.thing


def _is_large(value: Any) -> bool:
    size = size_of(value)
    return size.nbytes > _CACHE_BYTES or size.arrays > _CACHE_ARRAYS or size.items > _CACHE_ITEMS
