"""Captures how a trial's objects differ from those that it built, and writes such a capture back."""

import contextlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError, UntrustedAttribute
from harness.checkpoint.format.encoding import Encoder
from harness.checkpoint.format.lazy_tensor import StoredTensor
from harness.training.attributes.inventory import (
    DATASET,
    GLOBALS,
    SAMPLER,
    TRAINING_DATA,
    VALIDATION,
    Inventory,
    IsClosed,
    owner_of,
)
from harness.training.attributes.kinds import Kind, kind_of
from harness.training.attributes.nodes.base import ABSENT, CONTENTS, Marker, Node
from harness.training.attributes.nodes.keyed import DictNode, KeyedNode, NamespaceNode, ObjectNode
from harness.training.attributes.nodes.whole import TensorNode, WatchedNode
from harness.training.attributes.packing import SECRET, Key, Packer, Unpacker
from harness.training.attributes.set_up import SPOIL_A_RESUME, Entry, SetUp, is_lost_state
from harness.training.attributes.state_dicts import StateDicts, is_a_librarys_business
from harness.training.attributes.watch import HashBudget, always, digest, never, size_of

Changes = dict[str, dict[str, Any]]  # by root. `docs/reference/checkpoint-format.md` describes each one's keys.

_LEVELS_OF_A_MODEL = 16
_MISFITS = (LookupError, TypeError, ValueError, RuntimeError)
_OF_THE_PROCESS = "a module's or a class's variables belong to the process"


@dataclass(frozen=True)
class Omission:
    """A change that no checkpoint holds."""

    label: str
    reason: str
    is_lost_state: bool = False  # If it is false, the next process is expected to set it up again.
    root: str = ""

    @property
    def spoils_a_resume(self) -> bool:
        """Return False for the data's iterators, which a resume brings back by reading the data again."""
        return self.is_lost_state and self.root not in (*TRAINING_DATA, VALIDATION)


class AttributeTracker:
    def __init__(
        self,
        roots: Mapping[str, object],
        device: torch.device,
        is_secret: Callable[[str], bool],
        saved_elsewhere: Iterable[object] = (),
        wrapped: Iterable[object] = (),
        hashes_large_values: bool = True,
        is_closed: IsClosed | None = None,
    ) -> None:
        """Note the objects as they are now. Make it before anything is restored or trained."""
        self.inventory = Inventory(roots, saved_elsewhere, is_closed)
        self.inventory.begin(hashes_large_values)
        for node in self.inventory.nodes:
            if isinstance(node, WatchedNode) and node.root in TRAINING_DATA:
                node.keeps_a_copy = True  # A resume goes back to the start of the pass.
        self.set_up = SetUp(lambda value: self._packer().fault_in(value))
        self.omissions: dict[str, Omission] = {}
        self._device = device
        self.is_secret = is_secret
        self._state_dicts = StateDicts(self.inventory, wrapped)
        self._restored: set[Entry] = set()
        self._left_to_others: set[Node] = set()
        self._has_dropped = False
        self._budget = HashBudget()
        self.is_trusted = True  # whether what is restored may be anything, or comes from a checkpoint of unknown source
        for root in sorted(self.inventory.too_large - {GLOBALS}):
            self.omissions[root] = Omission(f"the furthest objects in {root}", "it has too many to watch")

    def _packer(self, copies: bool = False) -> Packer:
        return Packer(self.inventory, self.is_secret, copies)

    def _nodes(self, roots: Container[str] | None) -> list[Node]:
        compared = self.inventory.compared
        return compared if roots is None else [node for node in compared if node.root in roots]

    def look(self, roots: Container[str] | None = None) -> list[Entry]:
        """Return what has been assigned since the last look. Looking often tells a handle's flag from other state."""
        moved = [Entry(node, key) for node in self._nodes(roots) for key in node.look()]
        self.set_up.note(moved)
        self._has_dropped |= any(id(entry.built) in self.inventory.by_id for entry in moved)
        return moved

    def release_dropped(self) -> None:
        """Free what training has replaced. After this, nothing can be put back as it was built."""
        if self._has_dropped:
            self._has_dropped = False
            self.inventory.release_dropped()

    def _changed(self, roots: Container[str] | None, thorough: bool = False) -> list[Entry]:
        self.look(roots)
        may_hash = always if thorough else self._budget.grants
        changed = []
        for node in self._nodes(roots):
            if node not in self._left_to_others:
                changed += [Entry(node, key) for key in node.changed(may_hash)]
            elif isinstance(node, ObjectNode) and node.root != GLOBALS:
                changed += [Entry(node, key) for key in node.changed(never) if kind_of(node.get(key)) is Kind.ATOM]
        return changed

    @contextlib.contextmanager
    def plain_values_as_built(self) -> Iterator[None]:
        """Put numbers, texts and generators back for the length of the block, so another tracker starts from them."""
        now = {entry: entry.value for entry in self._changed(None) if _is_plain(entry)}
        for entry in now:
            entry.node.revert(entry.key)
        try:
            yield
        finally:
            for entry, value in now.items():
                entry.node.put(entry.key, value)

    def leave_to(self, other: "AttributeTracker") -> None:
        """Save only the plain numbers, texts and generators of the objects that the other tracker has.

        The other knows which of the rest are caches. It may have begun later, and then takes earlier changes for built.
        """
        theirs = {id(node.thing) for node in other.inventory.nodes if node.root != GLOBALS}
        shared = (node for node in self.inventory.compared if id(node.thing) in theirs)
        self._left_to_others.update(node for node in shared if kind_of(node.thing) is not Kind.GENERATOR)

    @contextlib.contextmanager
    def reading_data(self, roots: Container[str] = (DATASET,)) -> Iterator[None]:
        """Learn what a dataset changes by itself within the block, which may be its cache."""
        self.look()
        before = set(self._changed(roots))
        yield
        moved = [entry for entry in self.look() if entry.node.root in roots]
        self.set_up.note_reading([*moved, *set(self._changed(roots)) - before])

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Learn what a validation loads on first use, in its dataset or elsewhere."""
        self.look()
        before = set(self._changed(None))
        with self.reading_data([VALIDATION]):
            yield
        self.set_up.note_validation([each for each in self._changed(None) if each not in before])

    def capture(self, roots: Container[str] | None = None, thorough: bool = False) -> Changes:
        """Return the changes. Large values are hashed whole if `thorough`, and otherwise as often as is cheap.

        The result shares the live tensors, except those of the data, which a later batch must not alter.
        """
        changed = [entry for entry in self._changed(roots, thorough) if not self._state_dicts.cover(entry)]
        reasons = {entry: _OF_THE_PROCESS for entry in changed if _is_of_the_process(entry)}
        reasons |= self.set_up.left_out(changed)
        reasons |= {entry: SECRET for entry in changed if self._is_under_a_secret_key(entry)}
        by_root: dict[str, dict[Entry, Any]] = {}
        for entry in changed:
            if entry in reasons:
                self._omit(entry, reasons[entry], is_lost=reasons[entry] in SPOIL_A_RESUME)
                if entry.key is CONTENTS and owner_of(entry.node).path in self.set_up.caches:
                    self.inventory.compared.remove(entry.node)  # To look at a large cache takes time.
            else:
                by_root.setdefault(entry.node.root, {})[entry] = entry.value
        changes = {root: self._pack(values, root in TRAINING_DATA) for root, values in by_root.items()}
        for node in self._state_dicts.unwrapped():
            if (roots is None or node.root in roots) and (state := self._state_dict_of(node)):
                changes.setdefault(node.root, {}).setdefault("state_dicts", {})[node.path] = state[0]
        return {root: each for root, each in changes.items() if each}

    def _is_under_a_secret_key(self, entry: Entry) -> bool:
        return (isinstance(entry.node, DictNode) or "[" in entry.node.path) and self.is_secret(entry.name)

    def _omit(self, entry: Entry, reason: str, is_lost: bool = False) -> None:
        if entry.name not in self.omissions and not is_a_librarys_business(entry):
            self.omissions[entry.name] = Omission(
                entry.node.root if self.is_secret(entry.label) else entry.label, reason, is_lost, entry.node.root
            )

    def _pack(self, values: dict[Entry, Any], copies: bool) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for entry in [entry for entry, value in values.items() if value is ABSENT]:
            changes.setdefault("deleted", {}).setdefault(entry.node.path, []).append(entry.key)
            del values[entry]
        packer = self._packer(copies)
        # A library's own `state_dict` stands for the objects that it makes as it runs.
        wanted = {e: v for e, v in values.items() if not (kind_of(v) is Kind.OBJECT and is_a_librarys_business(e))}
        keyed = {entry: (Key(entry.key) if _has_a_dicts_key(entry) else None, value) for entry, value in wanted.items()}
        packed, objects, failures = packer.pack_all(keyed)
        for entry, fault in failures.items():
            self._omit(entry, str(fault), is_lost_state(fault, self._holds_new_tensors(wanted[entry])))
        for entry, (key, value) in packed.items():
            if entry.key is CONTENTS:
                changes.setdefault("contents", {})[entry.node.path] = value
            else:
                changes.setdefault("keys", {}).setdefault(entry.node.path, {})[
                    key if _has_a_dicts_key(entry) else entry.key
                ] = value
        return changes | objects

    def _state_dict_of(self, node: Node) -> list[Any]:
        """Return the state as a list of one, or an empty list if it cannot be saved."""
        try:
            state = node.thing.state_dict()
            text = json.dumps(Encoder({}).encode(state, "Its state_dict"), ensure_ascii=False)
        except Exception as error:
            reason = str(error).partition(". ")[0] if isinstance(error, CheckpointError) else f"it raised {error!r}"
            self.omissions.setdefault(node.path, Omission(f"{type(node.thing).__name__}.state_dict()", reason))
            return []
        if self.is_secret(text):
            self.omissions.setdefault(node.path, Omission(type(node.thing).__name__, SECRET))
            return []
        return [state]

    def restore(
        self, changes: Changes, roots: Container[str] | None = None, skips_untrusted: bool = False
    ) -> list[str]:
        """Write the changes, and undo those of an earlier call that they lack. Return the paths that did not fit."""
        misfits, written = [], set()
        faults = (*_MISFITS, UntrustedAttribute) if skips_untrusted else _MISFITS
        for root, saved in changes.items():
            if roots is not None and root not in roots:
                continue
            unpacker = Unpacker(self.inventory, saved, self._device, self.is_trusted)
            for path, key, packed in _writes_in(saved):
                try:
                    written.add(self._write(self._node_at(path, root), key, packed, unpacker))
                except faults:
                    misfits.append(path if key is CONTENTS else f"{path}.{key}")
        earlier = {entry for entry in self._restored if roots is None or entry.node.root in roots}
        for entry in earlier - written:
            entry.node.revert(entry.key)
        self._restored = self._restored - earlier | written
        self._pass_over(roots)
        return misfits

    def _node_at(self, path: str, root: str) -> Node:
        if (node := self.inventory.by_path[path]).root != root:
            raise KeyError(path)
        return node

    def _write(self, node: Node, key: Any, packed: Any, unpacker: Unpacker) -> Entry:
        entry = Entry(node, key if isinstance(key, str | Marker) else unpacker.unpack(key))
        is_read_in_place = isinstance(node, TensorNode) and key is CONTENTS and isinstance(packed, StoredTensor)
        value = packed if is_read_in_place else unpacker.unpack(packed)
        # A replay of the data may have made an equal object, which a running `__iter__` then holds too.
        is_new = isinstance(node, KeyedNode) and entry.value is not entry.built
        if not (is_new and node.root in TRAINING_DATA and digest(entry.value) == digest(value)):
            node.put(entry.key, value)
        return entry

    def load_state_dicts(self, changes: Changes) -> list[str]:
        """Restore the objects that were never wrapped. Call `restore` next. Return the paths that are not there."""
        misfits = []
        for root, saved in changes.items():
            unpacker = Unpacker(self.inventory, saved, self._device, self.is_trusted)
            for path, state in saved.get("state_dicts", {}).items():
                node = self.inventory.by_path.get(path)
                if node is None or node.root != root or not hasattr(node.thing, "load_state_dict"):
                    misfits.append(path)
                    continue
                node.thing.load_state_dict(unpacker.unpack(state))
                node.look()
                for key in node.changed(never):  # The trial may now build a setting differently.
                    if kind_of(node.get(key)) is Kind.ATOM and kind_of(Entry(node, key).built) is Kind.ATOM:
                        node.revert(key)
        return misfits

    def note_loaded(self, changes: Changes) -> None:
        """Have the next restore undo what the data's own `load_state_dict` has assigned, where `changes` say as much.

        That method tends to put copies in the place of objects that the trial holds too, or to leave a note for later.
        """
        contents = {path for root in TRAINING_DATA for path in changes.get(root, {}).get("contents", ())}
        for node in self._nodes(TRAINING_DATA):
            for entry in (Entry(node, key) for key in node.look() if key is not CONTENTS):
                built = self.inventory.by_id.get(id(entry.built))
                is_a_note = node.root == SAMPLER and kind_of(entry.value) is kind_of(entry.built) is Kind.ATOM
                if is_a_note or (built and (built.path in contents or digest(built.thing) == digest(entry.value))):
                    self._restored.add(entry)

    def has_generators(self, *roots: str) -> bool:
        return any(node.root in roots for node in self.inventory.generators())

    def misses_data_state(self, counts_caches: bool) -> bool:
        """Return whether the training data has state that only reading all earlier passes again brings back."""
        has_lost = any(each.is_lost_state and each.root in TRAINING_DATA for each in self.omissions.values())
        return has_lost or (counts_caches and any(path.startswith(DATASET) for path in self.set_up.caches))

    def reset(self, roots: Container[str]) -> None:
        """Put the objects back as they were built."""
        for entry in self._changed(roots, thorough=True):
            entry.node.revert(entry.key)
        self._pass_over(roots)

    def _pass_over(self, roots: Container[str] | None) -> None:
        """Keep the next look from taking what a restore has written for something that training did."""
        for node in self._nodes(roots):
            node.look()

    def accept_restored(self) -> None:
        """Take what other parts' restores have changed for built, since they will do so in every process."""
        self._pass_over(None)
        for entry in self._changed(None):
            if entry not in self._restored and entry.node.root not in TRAINING_DATA:
                entry.node.rebase(entry.key)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Take what the block changes for built, since every process runs it.

        Tensors are the exception. They may be made from the weights, which are others in the next process.
        """
        before = {entry: digest(entry.value, samples=True) for entry in self._changed(None)}
        yield
        assigned = {Entry(node, key) for node in self._nodes(None) for key in node.look()}
        for entry in dict.fromkeys([*self._changed(None), *assigned]):
            is_edited = entry.key is CONTENTS and before.get(entry) != digest(entry.value, samples=True)
            if (is_edited or entry in assigned) and not self._is_made_of_tensors(entry.value):
                entry.node.rebase(entry.key)

    def _is_made_of_tensors(self, value: Any) -> bool:
        return self._holds_new_tensors(value) and self._packer().fault_in(value) is None

    def _holds_new_tensors(self, value: Any) -> bool:
        return size_of(value, _LEVELS_OF_A_MODEL, seen=set(self.inventory.by_id)).tensors > 0


def _is_plain(entry: Entry) -> bool:
    if isinstance(entry.node, ObjectNode):
        return kind_of(entry.value) is kind_of(entry.built) is Kind.ATOM
    return kind_of(entry.node.thing) is Kind.GENERATOR


def _is_of_the_process(entry: Entry) -> bool:
    is_global = entry.node.root == GLOBALS and kind_of(entry.node.thing) is not Kind.GENERATOR
    return is_global or isinstance(entry.node, NamespaceNode)


def _has_a_dicts_key(entry: Entry) -> bool:
    """Return whether the key is data, which has to be packed, and not an attribute's name."""
    return isinstance(entry.node, DictNode) and entry.key is not CONTENTS


def _writes_in(saved: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    yield from ((path, CONTENTS, value) for path, value in saved.get("contents", {}).items())
    yield from ((path, key, value) for path, keys in saved.get("keys", {}).items() for key, value in keys.items())
    yield from ((path, key, ABSENT) for path, keys in saved.get("deleted", {}).items() for key in keys)
