"""A folder with a file, or a sharded folder, for each object: Accelerate, the transformers Trainer, hivemind."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.foreign.by_shape import as_count, rng_states
from harness.checkpoint.foreign.file_readers.dcp_folder import METADATA_FILE, read_dcp_folder
from harness.checkpoint.foreign.source import STATE_FILES, STATE_SUFFIXES, Source, read_json
from harness.checkpoint.format.saved_state import SavedPosition, SavedState
from harness.checkpoint.state.hook_view import LIST_KEYS

# {n} is the object's or the rank's number, and {_n} is that with an underscore, or nothing for the first.
_NAMES = {
    "models": (
        *("model{_n}.safetensors", "model{_n}.safetensors.index.json"),
        *("pytorch_model{_n}.bin", "pytorch_model{_n}.bin.index.json", "pytorch_model_fsdp{_n}.bin"),
        *("pytorch_model_fsdp_{n}", "pytorch_model_{n}", "model{_n}.pt", "model{_n}.pth"),
        "model{_n}/" + METADATA_FILE,
    ),
    "optimizers": (
        *("optimizer{_n}.bin", "optimizer{_n}.pt", "optimizer{_n}.pth", "optimizer_{n}"),
        *("optimizer{_n}/" + METADATA_FILE, "optim{_n}/" + METADATA_FILE),
    ),
    "lr_schedulers": (
        *("scheduler{_n}.bin", "scheduler{_n}.pt", "scheduler{_n}.pth"),
        *("lr_scheduler{_n}.bin", "lr_scheduler{_n}.pt", "lr_scheduler{_n}.pth"),
    ),
    "rng": ("random_states_{n}.pkl", "rng_state{_n}.pth", "rng_state_{n}.pth"),
}
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.(safetensors|bin)$")
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_HOLDS_NO_STATE = "training_args.bin"


def _files(source: Source, kind: str) -> Iterator[Path]:
    for n in itertools.count():
        found = source.first_of(*(name.format(n=n, _n=f"_{n}" if n else "") for name in _NAMES[kind]))
        if found is None and (kind, n) == ("models", 0):
            found = _lone_index(source.path)
        if found is None:
            return
        yield found.parent if found.name == METADATA_FILE else found


def _lone_index(folder: Path) -> Path | None:
    indexes = list(folder.glob("*.safetensors.index.json")) or list(folder.glob("*.bin.index.json"))
    return indexes[0] if len(indexes) == 1 else None


def _shards(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir() if _SHARD.search(entry.name))


def _own_parts(source: Source, rng_file: Path) -> dict[str, Any]:
    return {"rng": rng_states("", source.read_dict(rng_file))}


def detect(source: Source) -> bool:
    if not source.path.is_dir() or source.first_of(*STATE_FILES):
        return False
    if (first := next(_files(source, "models"), None)) is None:
        return bool(_shards(source.path) or source.first_of(*_ADAPTERS))  # Reading says what shards lack.
    # On its own, a `model.pt` is as likely to hold everything.
    return first.suffix not in (".pt", ".pth") or any(_files(source, "optimizers"))


def read(source: Source) -> SavedState:
    saved = SavedState(source.path, _layout_name(source))
    paths = {kind: list(_files(source, kind)) for kind in LIST_KEYS}
    if not paths["models"] and (adapter := source.first_of(*_ADAPTERS)):
        settings = source.first_of(ADAPTER_CONFIG)
        paths["models"], saved.adapter = [adapter], read_json(settings) if settings else {}
    if not paths["models"]:
        shard = _shards(source.path)[0]
        raise DamagedCheckpoint(source.path, f"has shards such as {shard}, and not the one index that lists them")
    for kind, key in LIST_KEYS.items():
        saved.fields[key] = [_read(source, path) for path in paths[kind]]
    saved.files = set(itertools.chain(*paths.values()))
    _read_the_rest(source, saved)
    return saved


def read_files_around(source: Source, engine_folder: Path, saved: SavedState) -> None:
    """Add what a trainer keeps beside DeepSpeed's folder. Its weights there are only a copy of the engine's."""
    schedulers = list(_files(source, "lr_schedulers"))
    if schedulers and not saved.fields.get(key := LIST_KEYS["lr_schedulers"]):
        saved.fields[key] = [_read(source, path) for path in schedulers]
    if settings := source.first_of(ADAPTER_CONFIG):  # The Trainer then leaves the frozen weights out.
        saved.adapter = read_json(settings)
    copies = [*_files(source, "models"), *map(source.path.joinpath, _ADAPTERS)]
    saved.files = {engine_folder, *engine_folder.iterdir(), *source.path.glob("global_step*"), *copies, *schedulers}
    _read_the_rest(source, saved)


def _read_the_rest(source: Source, saved: SavedState) -> None:
    if scaler := source.first_of("scaler.pt"):
        saved.fields["scaler_state_dict"] = source.read_dict(scaler)
    saved.own_parts = [functools.partial(_own_parts, source, file) for file in _files(source, "rng")]
    if saved.own_parts:
        saved.fields["rng_state"] = saved.own_parts[0]()["rng"]
    file = source.first_of("trainer_state.json")
    if file and (steps := as_count(read_json(file).get("global_step"))) is not None:
        saved.position = SavedPosition(steps, f"{file.name}: global_step", counts_steps=True)
    saved.files |= {*_files(source, "rng"), *filter(None, [scaler])}
    saved.note_unused_files(_other_state(source.path, saved.files))


def _other_state(folder: Path, used: set[Path]) -> list[str]:
    files = (file for file in sorted(folder.iterdir()) if file.suffix in (*STATE_SUFFIXES, ".pkl") and file not in used)
    return [file.name for file in files if file.name != _HOLDS_NO_STATE and not _SHARD.search(file.name)]


def _layout_name(source: Source) -> str:
    if source.first_of("trainer_state.json"):
        return "transformers Trainer"
    if source.first_of("random_states_0.pkl"):
        return "Accelerate"
    return "model and optimizer files" if any(_files(source, "optimizers")) else "model files"


def _read(source: Source, path: Path) -> dict[Any, Any]:
    if not path.is_dir():
        return source.read_dict(path)
    tree = read_dcp_folder(path, source.trust_pickle)
    inner = next((tree[key] for key in ("model", "optimizer", "optim") if key in tree), None)
    return inner if isinstance(inner, dict) else tree
