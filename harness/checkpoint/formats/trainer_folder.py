"""A folder with a file, or a sharded folder, for each object: Accelerate, the transformers Trainer, hivemind."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint.containers.dcp_folder import read_dcp_folder
from harness.checkpoint.formats.by_shape import as_count, rng_states
from harness.checkpoint.formats.source import STATE_FILES, Source, read_json
from harness.checkpoint.hook_view import LIST_KEYS
from harness.checkpoint.saved import Position, SavedState

# {n} is the object's number, and {_n} is that with an underscore, or nothing for the first.
_NAMES = {
    "models": (
        *("model{_n}.safetensors", "model{_n}.safetensors.index.json"),
        *("pytorch_model{_n}.bin", "pytorch_model{_n}.bin.index.json", "pytorch_model_fsdp{_n}.bin"),
        *("pytorch_model_fsdp_{n}", "pytorch_model_{n}", "model{_n}.pt", "model{_n}.pth"),
    ),
    "optimizers": ("optimizer{_n}.bin", "optimizer{_n}.pt", "optimizer{_n}.pth", "optimizer_{n}"),
    "lr_schedulers": ("scheduler{_n}.bin", "scheduler{_n}.pt", "scheduler{_n}.pth"),
}
_RNG_FILES = ("random_states_{rank}.pkl", "rng_state{_rank}.pth", "rng_state_{rank}.pth")
_PASSED_OVER = ("custom_checkpoint_*.pkl", "sampler*.bin", "dl_state*")


def _files(source: Source, kind: str) -> Iterator[Path]:
    for n in itertools.count():
        found = source.first_of(*(name.format(n=n, _n=f"_{n}" if n else "") for name in _NAMES[kind]))
        if found is None:
            return
        yield found


def _rng_files(source: Source) -> Iterator[Path]:
    for rank in itertools.count():
        found = source.first_of(*(name.format(rank=rank, _rank=f"_{rank}" if rank else "") for name in _RNG_FILES))
        if found is None:
            return
        yield found


def _own_parts(source: Source, rng_file: Path) -> dict[str, Any]:
    return {"rng": rng_states("", source.read_dict(rng_file))}


def detect(source: Source) -> bool:
    first = next(_files(source, "models"), None) if source.path.is_dir() and not source.first_of(*STATE_FILES) else None
    # On its own, a `model.pt` is as likely to hold everything.
    return first is not None and (first.suffix not in (".pt", ".pth") or any(_files(source, "optimizers")))


def read(source: Source) -> SavedState:
    saved = SavedState(source.path, _name(source))
    for kind, key in LIST_KEYS.items():
        saved.fields[key] = [_read(source, path) for path in _files(source, kind)]
    if scaler := source.first_of("scaler.pt"):
        saved.fields["scaler_state_dict"] = source.read_dict(scaler)
    saved.own_parts = [functools.partial(_own_parts, source, file) for file in _rng_files(source)]
    if saved.own_parts:
        saved.fields["rng_state"] = saved.own_parts[0]()["rng"]
    if file := source.first_of("trainer_state.json"):
        steps = as_count(read_json(file).get("global_step"))
        saved.position = None if steps is None else Position(steps, f"{file.name}: global_step", counts_steps=True)
    if others := sorted(file.name for pattern in _PASSED_OVER for file in source.path.glob(pattern)):
        saved.notes.append(f"These files are not used: {', '.join(others)}.")
    return saved


def _name(source: Source) -> str:
    if source.first_of("trainer_state.json"):
        return "transformers Trainer"
    if source.first_of(_RNG_FILES[0].format(rank=0)):
        return "Accelerate"
    return "model and optimizer files" if any(_files(source, "optimizers")) else "model files"


def _read(source: Source, path: Path) -> dict[Any, Any]:
    if not path.is_dir():
        return source.read_dict(path)
    tree = read_dcp_folder(path, source.trust_pickle)
    inner = tree.get("model", tree.get("optimizer"))
    return inner if isinstance(inner, dict) else tree
