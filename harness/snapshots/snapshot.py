"""The copy of a code folder that an experiment keeps. No trial runs in it: each gets a copy of its own."""

import json
import shutil
from pathlib import Path
from typing import Self

import xxhash

from harness.checkpoint.format.script_folder import checksum_of
from harness.config.experiment import ExperimentConfig
from harness.snapshots.code_folder import CodeFolder, is_source
from harness.snapshots.linked_paths import LinkedState
from harness.system.files import clone_file, replace_durably

LINK = "link"  # begins the index's entry for a link, where a copied file has its checksum


class SnapshotFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.code = path / "code"
        self.index = path / "code.json"
        self.archive = path / "checkpoint-code.zip"  # each checkpoint carries this as its `code.zip`
        self.first_archive = path / "code.zip"  # the archive of release 0.1.0, which did not keep all secrets out
        self.private_list = path / "private.json"  # the names of the files that never leave the home
        self.provenance = path / "provenance.json"

    @classmethod
    def in_experiment(cls, folder: Path, version: int) -> Self:
        """Return one version of an experiment's code. The first lies in the experiment's own folder."""
        return cls(folder if version == 1 else folder / f"version-{version}")

    def digests(self) -> dict[str, str]:
        return dict(json.loads(self.index.read_text()))

    def copied(self) -> list[str]:
        return [name for name, digest in self.digests().items() if not digest.startswith(LINK)]

    def file_sizes(self) -> dict[str, int]:
        """Return the size of each copied file that is still there."""
        return {name: (self.code / name).stat().st_size for name in self.copied() if (self.code / name).is_file()}

    def linked_states(self) -> dict[str, LinkedState]:
        """Return how the paths in `runtime.linked_paths` were when the experiment was submitted."""
        file = self.path / "linked.json"
        states = json.loads(file.read_text()) if file.exists() else {}
        return {name: LinkedState(*state) for name, state in states.items()}

    def source_digest(self) -> str:
        sources = sorted(item for item in self.digests().items() if is_source(item[0]))
        return xxhash.xxh3_128_hexdigest(json.dumps(sources).encode())

    def copy_to(self, other: "SnapshotFolder") -> None:
        other.path.mkdir(parents=True, exist_ok=True)
        shutil.copytree(self.code, other.code, symlinks=True, copy_function=lambda a, b: clone_file(Path(a), Path(b)))
        for file in (self.index, self.archive, self.private_list, self.provenance, self.path / "linked.json"):
            if file.exists():
                clone_file(file, other.path / file.name)

    def write(self, code: CodeFolder, config: ExperimentConfig) -> None:
        for name in ("", *code.folders):
            (self.code / name).mkdir(parents=True)
        for name in code.files:
            clone_file(code.original(name), self.code / name)
        for name, target in code.links.items():
            (self.code / name).symlink_to(target)
        digests = {name: checksum_of(self.code / name) for name in code.files} | dict.fromkeys(code.links, LINK)
        self.index.write_text(json.dumps(digests))
        states = {name: LinkedState.of(code.original(name)) for name in config.runtime.linked_paths}
        replace_durably(self.path / "linked.json", json.dumps(states))
