"""Writes a checkpoint of any layout in one that other tools read."""

import dataclasses
import json
import pickle
import shlex
import shutil
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.foreign.source import EXPORT_MARK
from harness.checkpoint.format.lazy_tensor import AnyTensor, Loader, leaves
from harness.checkpoint.format.manifest import CODE_FILE
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.format.tensor_file import write_tensor_file
from harness.checkpoint.huggingface.writing import write_pretrained
from harness.checkpoint.restore.position import known_position
from harness.checkpoint.restore.renaming import is_averaged
from harness.checkpoint.state.copies.part import WEIGHT_COPIES
from harness.checkpoint.state.hook_view import LIST_KEYS, view_of_parts
from harness.checkpoint.state.validated_weights import VALIDATED_WEIGHTS, as_validated
from harness.checkpoint.tools.values import models_in_order, tidy_parts
from harness.system.files import sync, sync_tree

_TORCH_KEYS = {"models": "model", "optimizers": "optimizer", "lr_schedulers": "lr_scheduler"}
_OFTEN_EMPTY = (VALIDATED_WEIGHTS, WEIGHT_COPIES)


def export(saved: SavedState, out: Path, format_name: str, trust_pickle: bool, model: str | None = None) -> list[str]:
    """Write `out`, which appears only once it is whole. Return the names of what the format has no place for."""
    if format_name in ("safetensors", "huggingface"):
        saved = dataclasses.replace(saved, parts=as_validated(saved.parts))
    elif saved.parts.get(VALIDATED_WEIGHTS):
        saved.notes.append(
            "The weights are those that training goes on with, as the optimizer's state needs. "
            "For those that were validated, export as safetensors."
        )
    parts = {name: part for name, part in tidy_parts(saved).items() if part or name not in _OFTEN_EMPTY}
    partial = out.with_name(f"export-{uuid.uuid4().hex[:8]}.partial")
    try:
        if format_name == "huggingface":
            left_out = write_pretrained(saved, parts, partial, model)
        else:
            left_out = _WRITERS[format_name](saved, parts, partial, Loader(torch.device("cpu"), {}, trust_pickle))
        (sync_tree if partial.is_dir() else sync)(partial)
        partial.rename(out)
        sync(out.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)
    return [name for name in left_out if name not in parts or any(leaves(parts[name]))]


def _write_safetensors(saved: SavedState, parts: dict[str, Any], path: Path, loader: Loader) -> list[str]:
    label_of = {name: saved.labels.get(old, "") for name, old in models_in_order(saved).items()}
    models = [name for name, label in label_of.items() if name == "models/0" or not is_averaged(label)]
    labels = [label_of[name] for name in models]
    prefixes = labels if len(set(labels) - {""}) == len(models) else [name.replace("/", ".") for name in models]
    entries = {
        f"{prefix}.{key}" if len(models) > 1 else key: value
        for name, prefix in zip(models, prefixes, strict=True)
        for key, value in parts[name].items()
    }
    tensors = {key: value for key, value in entries.items() if isinstance(value, AnyTensor)}
    write_tensor_file(path, tensors, metadata={"format": "pt"} | EXPORT_MARK)  # transformers asks for the format
    return [*(entries.keys() - tensors.keys()), *(name for name in parts if name not in models)]


def _loaded_view(parts: dict[str, Any], loader: Loader) -> tuple[dict[str, Any], dict[str, Any]]:
    view, hidden = view_of_parts(parts)
    view = loader.load(view)
    state = view.get("rng_state", {}).get("np_rng_state")
    if isinstance(state, tuple):  # NumPy takes a list as well, and so does `torch.load` with its default guard
        view["rng_state"]["np_rng_state"] = tuple(x.tolist() if isinstance(x, np.ndarray) else x for x in state)
    return view, hidden


def _write_torch(saved: SavedState, parts: dict[str, Any], path: Path, loader: Loader) -> list[str]:
    view, hidden = _loaded_view(parts, loader)
    state: dict[str, Any] = {}
    for kind, key in _TORCH_KEYS.items():
        items = view.pop(LIST_KEYS[kind])
        names = models_in_order(saved).values() if kind == "models" else saved.of_kind(kind)
        labels = [saved.labels.get(name, "") for name in names]
        if len(set(labels) - {""}) == len(items) > 1:  # the saver's names say which is which
            state |= dict(zip(labels, items, strict=True))
        elif len(items) == 1:
            state[key] = items[0]
        elif items:
            state[f"{key}s"] = items
    left_out = []
    for name, value in hidden.items():
        if name.startswith("objects/") and name.partition("/")[2] not in state | view:
            state[name.partition("/")[2]] = loader.load(value)
        else:
            left_out.append(name)
    if position := known_position(saved):
        state["batches"] = position.count
    _save(view | state | EXPORT_MARK, path)
    return left_out


def _write_determined(saved: SavedState, parts: dict[str, Any], folder: Path, loader: Loader) -> list[str]:
    view, hidden = _loaded_view(parts, loader)
    if not {"cpu_rng_state", "np_rng_state", "random_rng_state"} <= view.get("rng_state", {}).keys():
        view.pop("rng_state", None)  # Determined needs all three or none
    folder.mkdir()
    _save(view, folder / "state_dict.pth")
    position, manifest = known_position(saved), saved.manifest
    batches = position.count if position else 0
    if position is not None:
        # Determined restores these only in the trial of that id, and its local mode is trial 0.
        counters = {"trial_id": 0, "last_ckpt": batches, "step_id": 0, "last_val": batches, "batches_trained": batches}
        counters["epochs_trained"] = manifest.progress.epochs if manifest else 0
        (folder / "trial_state.pkl").write_bytes(pickle.dumps(counters, protocol=4))
    metadata = {"framework": f"torch-{torch.__version__}", "format": "pickle", "determined_version": "0.38.1"}
    (folder / "metadata.json").write_text(json.dumps(metadata | ({"steps_completed": batches} if position else {})))
    if manifest is not None:
        entry = manifest.trial.trial_class or manifest.trial.config["entrypoint"]
        load_data = {
            "trial_type": "PyTorchTrial",
            "experiment_config": manifest.trial.config,
            "hparams": manifest.hyperparameters,
            "trial_cls_spec": entry.replace("/", ".") if isinstance(entry, str) else shlex.join(entry),
        }
        (folder / "load_data.json").write_text(json.dumps(load_data))
        with zipfile.ZipFile(saved.path / CODE_FILE) as archive:
            archive.extractall(folder / "code")
    return list(hidden)


def _save(state: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise CheckpointError(f"Cannot write {path}: {error}. Free some space there.") from None


_WRITERS: dict[str, Callable[[SavedState, dict[str, Any], Path, Loader], list[str]]] = {
    "safetensors": _write_safetensors,
    "torch": _write_torch,
    "determined": _write_determined,
}
