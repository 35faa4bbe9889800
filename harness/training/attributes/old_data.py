"""Leaves out of a restore what was loaded on first use under settings that have changed, so that it is loaded anew."""

import logging
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from harness.text import abbreviate
from harness.training.attributes.first_use import globals_of, read_on_first_use
from harness.training.attributes.inventory import owner_of
from harness.training.attributes.kinds import attributes_of
from harness.training.attributes.nodes.base import CONTENTS
from harness.training.attributes.set_up import Entry, attribute_of, place_of
from harness.training.attributes.tracker import AttributeTracker, Changes
from harness.training.state.restoring.new_inputs import NewInputs

_log = logging.getLogger("harness")


def without_old_data(changes: Changes, tracker: AttributeTracker, inputs: NewInputs) -> Changes:
    if not inputs.may_validate_otherwise:
        return changes
    saved = [(path, CONTENTS) for own in changes.values() for path in own.get("contents", ())]
    saved += [(path, key) for own in changes.values() for path, keys in own.get("keys", {}).items() for key in keys]
    nodes = tracker.inventory.by_path
    old = {
        (path, key): entry.label
        for path, key in saved
        if path in nodes and _is_old(entry := Entry(nodes[path], key), tracker, inputs)
    }
    if old:
        labels = abbreviate(sorted({label for label in old.values() if not tracker.is_secret(label)}), 6)
        _log.info("The settings are not the checkpoint's, so these are loaded anew on first use: %s.", labels)

    def rest_of(own: dict[str, Any]) -> dict[str, Any]:
        contents = {path: value for path, value in own.get("contents", {}).items() if (path, CONTENTS) not in old}
        keys = {
            path: {key: value for key, value in values.items() if (path, key) not in old}
            for path, values in own.get("keys", {}).items()
        }
        return own | {"contents": contents, "keys": keys}

    return {root: rest_of(own) for root, own in changes.items()}


def _is_old(entry: Entry, tracker: AttributeTracker, inputs: NewInputs) -> bool:
    """Return whether a validation has loaded the value, or its filling names one of the new settings."""
    if place_of(entry) in tracker.set_up.filled_by_validating:
        return True
    owner = owner_of(entry.node).thing
    cls: type = type(owner)
    if not inputs.settings or not (read := read_on_first_use(cls, attribute_of(entry))):
        return False
    layers = dict(owner.named_children()) if isinstance(owner, Module) else {}
    variables = {**globals_of(cls), **attributes_of(owner), **layers}
    # A copy of `self.model` does not come from a section of the settings that is named `model` too.
    trained = {name for name, value in variables.items() if isinstance(value, Module | Optimizer)}
    return bool((read - trained) & inputs.names_on(variables))
