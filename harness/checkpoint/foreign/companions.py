"""Finds the files beside a checkpoint that hold more of its state, and tells them from other checkpoints' files."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointError, UntrustedPickle
from harness.checkpoint.foreign.by_shape import rng_states, sort_by_shape
from harness.checkpoint.foreign.file_readers.dcp_folder import METADATA_FILE, read_dcp_folder
from harness.checkpoint.foreign.file_readers.torch_file import looks_like_torch_file, read_torch_file
from harness.checkpoint.foreign.kinds import Kind, kind_named, kind_of_words, words_of
from harness.checkpoint.foreign.source import Source, is_an_export, read_json
from harness.checkpoint.format.saved_state import SavedState

_ENDINGS = "pth?|ckpt|bin|safetensors|tar|pkl|distcp|state|opt|optim|optimizer|sched|scheduler|ema"
_SUFFIX = re.compile(rf"(\.pth?)?\.({_ENDINGS})(?P<rank>[-_.]?(rank)?\d+)?$")
_SHARD = re.compile(r"(rank|shard|part)[-_]?\d+(-of-\d+)?|\d+-of-\d+")
_DECIMAL = re.compile(r"\d+\.\d+")  # a metric's value or a decay, and no step
_REGISTERED = re.compile(r"custom_checkpoint_\d+")  # Accelerate numbers the objects that a script has registered
_FIRST_GENERATORS = re.compile(r"(rng|random)(_states?)?(_0)?\b")  # Rank 0's, where each rank has a file
_ENGINE_FOLDER = re.compile(r"global_step\d+")  # DeepSpeed's
_IN_ANY_NAME = {"checkpoint", "ckpt", "pytorch", "last", "latest", "final", "epoch", "ep", "step", "iter", "global"}
_NOT_WEIGHTS = {"rng", "random", "args", "trainer", "training", "train", "extra", "custom", "meta"}


@dataclass(frozen=True)
class Companion:
    path: Path
    kind: Kind | None  # as far as its name tells
    state: Any = None
    fault: str | None = None  # why it cannot be used

    @property
    def name(self) -> str:
        return _SUFFIX.sub("", self.path.name)

    @property
    def is_anonymous(self) -> bool:
        return _REGISTERED.fullmatch(self.name) is not None

    def rng_states(self) -> dict[str, Any]:
        return rng_states("", self.state) if _FIRST_GENERATORS.fullmatch(self.name) else {}


@dataclass(frozen=True)
class _Tag:
    """What a file's name says of the checkpoint that it belongs to: a step, and words such as `best` or `resnet`."""

    numbers: tuple[int, ...]
    words: frozenset[str]

    @staticmethod
    def of(path: Path) -> "_Tag":
        name = _SUFFIX.sub("", path.name)
        for pattern in (_REGISTERED, _FIRST_GENERATORS, _SHARD, _DECIMAL):
            name = pattern.sub("", name)
        words = words_of(name) - _IN_ANY_NAME - _NOT_WEIGHTS
        own = frozenset(word for word in words if kind_named(word) in (None, Kind.SNAPSHOT))
        return _Tag(tuple(map(int, re.findall(r"\d+", name))), own)


def is_named_as_a_companion(path: Path) -> bool:
    return kind_of_words(words_of(path.name) - _Tag.of(path).words) is not None


def companions_of(saved: SavedState, trust_pickle: bool, wanted: Collection[str]) -> list[Companion]:
    """Return the state that lies beside the checkpoint. `wanted` has the trial's names for what it still lacks."""
    if saved.path.is_file() and is_an_export(saved.path):
        return []
    found = list(_Search(saved.path, saved, trust_pickle, wanted).companions())
    folder = saved.path if saved.path.is_dir() else saved.path.parent
    if _is_one_models_folder(folder):
        found += _Search(folder.parent, saved, False, wanted).companions()
    return found


def _is_one_models_folder(folder: Path) -> bool:
    """Return whether the folder is one among those of a checkpoint, as `unet` is beside `unet_ema`."""
    signs = (f"{folder.name}_ema", f"ema_{folder.name}", "random_states_0.pkl")
    return folder.name == "model" or any((folder.parent / name).exists() for name in signs)


def _may_hold_state(path: Path) -> bool:
    is_a_schedule_as_json = path.suffix == ".json" and kind_named(path.stem) is Kind.SCHEDULE
    is_known = _SUFFIX.search(path.name) or (is_a_schedule_as_json and not _Tag.of(path.with_suffix("")).words)
    return path.is_file() and bool(is_known) and not path.name.startswith(".")


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except PermissionError:  # A shared folder may hold other users' runs.
        return []


def _is_a_shard(path: Path) -> bool:
    suffix = _SUFFIX.search(path.name)
    return bool(_SHARD.search(path.name) or (suffix and suffix["rank"]))


class _Search:
    """Searches a folder that is one checkpoint, or the folder of a checkpoint that is one file."""

    def __init__(self, main: Path, saved: SavedState, trust_pickle: bool, wanted: Collection[str]) -> None:
        self._main = main
        self._is_a_folder = main.is_dir()
        self._tag = _Tag((), frozenset()) if self._is_a_folder else _Tag.of(main)
        # Trust in one file does not extend to whatever lies next to it.
        self._trusts_pickle = trust_pickle and self._is_a_folder
        self._wanted = [words_of(name) for name in wanted]
        read = {saved.path, saved.path.parent, *saved.files}
        listed = _listing(main if self._is_a_folder else main.parent)
        self._entries = [path for path in listed if path not in read and (path.is_dir() or _may_hold_state(path))]
        self._others = {_Tag.of(path) for path in self._entries if self._may_be_another_checkpoint(path)} - {self._tag}

    def companions(self) -> Iterator[Companion]:
        for path in self._entries:
            kind = self._kind_of(path)
            belongs = self._belongs(path) if kind or path.is_file() else False
            if belongs is not False and path.is_file() and is_an_export(path):
                continue
            if belongs is None and kind is not None:
                yield Companion(path, kind, fault=f"its name does not tell whether it was saved with {self._main.name}")
            elif belongs and (companion := self._read(path, kind)):
                yield companion

    def _may_be_another_checkpoint(self, path: Path) -> bool:
        words = words_of(_SUFFIX.sub("", path.name))
        is_other_state = words & _NOT_WEIGHTS or words in self._wanted or "state" in path.name.split(".")
        return path.is_file() and not (is_other_state or is_named_as_a_companion(path) or _is_a_shard(path))

    def _kind_of(self, path: Path) -> Kind | None:
        if path.is_dir() and _ENGINE_FOLDER.fullmatch(path.name):
            return Kind.OPTIMIZER
        if kind := kind_of_words(words_of(path.name) - self._tag.words):
            return kind
        inner = _listing(path) if path.is_dir() and self._is_a_folder and not _Tag.of(path).numbers else []
        has_shards = any(_is_a_shard(file) and kind_named(file.name) is Kind.OPTIMIZER for file in inner)
        return Kind.OPTIMIZER if has_shards else None

    def _belongs(self, path: Path) -> bool | None:
        """Return whether the entry was saved with the checkpoint, or None if the names leave that open."""
        tag, own, others = _Tag.of(path.with_suffix("") if path.suffix == ".json" else path), self._tag, self._others
        if tag == own:
            return True
        if tag in others or any(other.words - own.words and other.words <= tag.words for other in others):
            return False
        if self._is_a_folder or (_ENGINE_FOLDER.fullmatch(path.name) and not own.numbers):
            return True
        if tag.numbers and tag.numbers != own.numbers:
            return None if tag.numbers == (*own.numbers, 0) else False  # The 0 may be a rank's.
        if tag.numbers == own.numbers and tag.words >= own.words:
            return True
        if not tag.numbers and any(other.words == own.words and other.numbers > own.numbers for other in others):
            return False  # A later save has overwritten it.
        has_rivals = any(other.numbers == tag.numbers or not tag.numbers for other in others)
        return True if tag.words <= own.words and not has_rivals else None

    def _read(self, path: Path, kind: Kind | None) -> Companion | None:
        fault = "it is a shard, in a layout that cannot be read" if path.is_file() and _is_a_shard(path) else None
        if fault and kind:
            return Companion(path, kind, fault=fault)
        try:
            state = self._read_folder(path) if path.is_dir() else self._read_file(path)
        except UntrustedPickle:
            fault = "it holds pickled objects, which are loaded only from a folder that is given with --trust-pickle"
            return Companion(path, kind, fault=fault)
        except CheckpointError as error:
            return Companion(path, kind, fault=str(error).replace(str(path), "it").rstrip("."))
        companion = Companion(path, kind, state, fault)
        return None if state is None or self._is_a_checkpoint(companion) else companion

    def _read_file(self, path: Path) -> Any:
        if path.suffix == ".json":
            return read_json(path)
        if kind_named(path.name) is Kind.AVERAGE and looks_like_torch_file(path):
            state = read_torch_file(path, trust_pickle=False) if not self._trusts_pickle else None
            if isinstance(state, list | tuple):  # one tensor for each parameter
                return state
        return Source(path, self._trusts_pickle).read_dict(path)

    def _read_folder(self, folder: Path) -> Any:
        if (folder / METADATA_FILE).exists():
            return read_dcp_folder(folder, self._trusts_pickle)
        files = [file for file in _listing(folder) if _may_hold_state(file)]
        indexes = list(folder.glob("*.index.json"))
        is_another_run = len(files) > 1 and _Tag.of(folder).words and not any(map(_is_a_shard, files))
        if not files or is_another_run:
            return None
        if len(indexes) != 1 and (len(files) > 1 or _is_a_shard(files[0])):
            raise CheckpointError(f"{folder} holds shards, in a layout that cannot be read")
        state = Source(folder, self._trusts_pickle).read_dict((indexes or files)[0])
        # diffusers keeps an average's count of steps among the model's settings.
        settings = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        return {key: value for key, value in settings.items() if isinstance(value, int | float)} | state

    def _is_a_checkpoint(self, companion: Companion) -> bool:
        """Return whether the file holds trained weights of its own, which the rest of its state goes with."""
        if not isinstance(companion.state, dict) or companion.is_anonymous or words_of(companion.name) in self._wanted:
            return False
        contents = SavedState(companion.path, "")
        sort_by_shape(contents, companion.state, "")
        models = [label for name, label in contents.labels.items() if name.startswith("models/")]
        if companion.rng_states() or all(kind_named(label) is Kind.AVERAGE for label in models):
            return False
        return companion.kind is None or "optimizers/0" in contents.labels
