"""Averages the weights of several checkpoints, one tensor at a time."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.foreign.trainer_folder import ADAPTER_CONFIG
from harness.checkpoint.format.lazy_tensor import AnyTensor, Piece, StoredTensor, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.huggingface.reading import DECISIVE_SETTINGS
from harness.checkpoint.state.models import shape_of
from harness.checkpoint.state.validated_weights import as_validated
from harness.checkpoint.tools.values import bare_weights, models_in_order


def average(checkpoints: Sequence[SavedState]) -> SavedState:
    """Return the last checkpoint with the mean of all their models, and no other state. Nothing is read yet."""
    last, models = checkpoints[-1], [_models_of(each) for each in checkpoints]
    shapes = [{f"{name}/{key}": shape_of(v) for name in own for key, v in own[name].items()} for own in models]
    for saved, own in zip(checkpoints, shapes, strict=True):
        if odd := [name for name in shapes[-1] | own if own.get(name, ()) != shapes[-1].get(name, ())]:
            here, there = (side.get(odd[0], "missing") for side in (own, shapes[-1]))
            raise CheckpointError(
                f"{odd[0]} is {here} in {saved.path} and {there} in {last.path}. Give checkpoints of one architecture."
            )
    _check_adapters(checkpoints)
    parts = {name: {key: _mean([own[name][key] for own in models]) for key in models[-1][name]} for name in models[-1]}
    notes = [note for each in checkpoints for note in each.notes]
    if any(key.endswith("running_var") for weights in parts.values() for key in weights):
        notes.append("BatchNorm's statistics are averaged too, which only approximates those of the averaged model.")
    labels = {new: last.labels[old] for new, old in models_in_order(last).items() if old in last.labels}
    return dataclasses.replace(last, parts=parts, labels=labels, notes=notes, position=None, counters=[])


def _check_adapters(checkpoints: Sequence[SavedState]) -> None:
    adapters = [(saved.path, _adapters_of(saved)) for saved in checkpoints]
    for (one, own), (other, theirs) in itertools.pairwise(each for each in adapters if each[1]):
        for a, b, key in ((a, b, key) for a, b in zip(own, theirs, strict=False) for key in DECISIVE_SETTINGS):
            if a.get(key) != b.get(key):
                raise CheckpointError(
                    f"The adapter's {key} is {a.get(key)} in {one} and {b.get(key)} in {other}, so their weights mean "
                    "different things. Give checkpoints with the same settings."
                )


def _adapters_of(saved: SavedState) -> list[dict[str, Any]]:
    if saved.adapter is not None:
        return [saved.adapter]
    models = saved.manifest.pretrained if saved.manifest else []
    return [json.loads(each.files[ADAPTER_CONFIG]) for each in models if ADAPTER_CONFIG in each.files]


def _models_of(saved: SavedState) -> dict[str, dict[str, Any]]:
    saved = dataclasses.replace(saved, parts=as_validated(saved.parts))
    return {new: bare_weights(saved, old) for new, old in models_in_order(saved).items()}


def _mean(values: Sequence[Any]) -> Any:
    """Return the mean in the last one's type. Whatever has no mean, such as a count, is the last one's."""
    last = values[-1]
    if not isinstance(last, AnyTensor) or not (last.dtype.is_floating_point or last.dtype.is_complex):
        return last

    def read() -> torch.Tensor:
        total = torch.zeros(last.shape, dtype=torch.complex128 if last.dtype.is_complex else torch.float64)
        for each in values:
            total += loaded(each).to(total.dtype)
        return total.div_(len(values)).to(last.dtype)

    return StoredTensor(last.dtype, tuple(last.shape), [Piece([0] * last.ndim, last.shape, read)])
