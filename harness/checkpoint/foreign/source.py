"""A file or folder that may be a checkpoint, read at most once however many layouts look at it."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import safetensors
import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.foreign.file_readers.safe_pickle import parsing
from harness.checkpoint.foreign.file_readers.safetensors_file import (
    looks_like_safetensors,
    read_indexed,
    read_safetensors,
)
from harness.checkpoint.foreign.file_readers.torch_file import looks_like_torch_file, read_torch_file
from harness.checkpoint.stores.file_access import DIRECT, FileAccess
from harness.ranks import Ranks

# Determined has used these names, newest first.
STATE_FILES = ("state_dict.pth", "determined/state_dict.pth", "pedl/state_dict.pth", "checkpoint.pt")
STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
# An exported file is whole, so its name, such as `avg.pt`, ties it to no other in its folder.
EXPORT_MARK = {"exported_by": "trial-harness"}


class Source:
    def __init__(self, path: Path, trust_pickle: bool, files: FileAccess = DIRECT, ranks: Ranks | None = None) -> None:
        """If all of `ranks` read a checkpoint of ours, they share the checking of its files among them."""
        self.path = path
        self.trust_pickle = trust_pickle
        self.files = files
        self.ranks = ranks or Ranks()

    def first_of(self, *names: str) -> Path | None:
        """Return the first of these files that the folder holds."""
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    @functools.cached_property
    def state_file(self) -> Path | None:
        """Return the file of a layout that keeps all state in one."""
        return self.path if self.path.is_file() else self.first_of(*STATE_FILES)

    @functools.cached_property
    def state(self) -> dict[Any, Any]:
        return {} if self.state_file is None else self.read_dict(self.state_file)

    def read_dict(self, file: Path) -> dict[Any, Any]:
        """Read a file of weights or state. Its first bytes tell its kind."""
        with parsing(file, "a checkpoint"):
            may_be_safetensors = file.suffix == ".safetensors" or looks_like_safetensors(file)
            is_safetensors = may_be_safetensors and not looks_like_torch_file(file)
        if file.name.endswith(".index.json"):
            return read_indexed(file, self.read_dict)
        value = read_safetensors(file) if is_safetensors else read_torch_file(file, self.trust_pickle)
        if isinstance(value, torch.nn.Module):  # only a trusted pickle gives one
            value = value.state_dict()
        if not isinstance(value, dict):
            kind = type(value).__name__.removeprefix("Stored")
            raise CheckpointError(f"{file} holds a {kind}, not a dict of state. Give a file that holds a state_dict.")
        value = {key: item for key, item in value.items() if key not in EXPORT_MARK} if _is_marked(value) else value
        modules = {key: item.state_dict() for key, item in value.items() if isinstance(item, torch.nn.Module)}
        return value | modules if modules else value


def is_an_export(file: Path) -> bool:
    """Return whether `harness checkpoint export` or `average` wrote the file. Any fault is left to its reader."""
    with contextlib.suppress(CheckpointError), parsing(file, "a checkpoint"):
        if looks_like_torch_file(file):
            return _is_marked(read_torch_file(file, trust_pickle=False))
        with safetensors.safe_open(file, "pt") as opened:
            return _is_marked(opened.metadata())
    return False


def _is_marked(state: Any) -> bool:
    return isinstance(state, dict) and all(
        isinstance(found := state.get(key), str) and found == value for key, value in EXPORT_MARK.items()
    )


def read_json(file: Path) -> dict[str, Any]:
    with parsing(file, "a JSON object"):
        return dict(json.loads(file.read_bytes()).items())
