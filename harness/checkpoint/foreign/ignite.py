"""Ignite's `Checkpoint` handler: one dict with the user's keys, one of which is the engine's state."""

from collections.abc import Mapping
from typing import Any

from harness.checkpoint.foreign.by_shape import as_count, sort_by_shape
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.saved_state import SavedPosition, SavedState


def _engine_key(source: Source) -> Any:
    for key, value in source.state.items():
        if isinstance(value, Mapping) and {"iteration", "epoch_length"} <= value.keys():
            return key
    return None


def detect(source: Source) -> bool:
    return _engine_key(source) is not None


def read(source: Source) -> SavedState:
    assert source.state_file is not None
    saved, state, key = SavedState(source.state_file, "Ignite"), dict(source.state), _engine_key(source)
    if (iteration := as_count(state.pop(key)["iteration"])) is not None:
        saved.position = SavedPosition(iteration, f"{source.state_file.name}: {key}.iteration")
    sort_by_shape(saved, state, source.state_file.name)
    return saved
