"""What a worker is to do."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from harness.checkpoint.format.manifest import GitState
from harness.checkpoint.stores.remote import Remote
from harness.config.experiment import ExperimentConfig
from harness.protocol.faults import RestartState
from harness.protocol.forks import Branch
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.version import UNVERSIONED, VERSION, check_is_readable
from harness.system.files import replace_durably, uncached


class DryRun(BaseModel):
    """A short run for `check` or `--test`. It may save halfway and one step later, and pause at the first."""

    batches: int
    saves: bool = True
    pauses: bool
    split: str | None = None  # For `harness evaluate`: it trains nothing, and scores its start on this data.


class Replay(BaseModel):
    """A rerun for `harness trial replay`, which has the user's terminal."""

    until: int | None  # the position at which to stop, if that comes before the trial's end
    saves: bool  # It takes one checkpoint, where it stops, or none.
    debugs: bool = False  # An exception opens the debugger.
    debug_at: int | None = None  # So does this batch.
    rank: int = 0  # the one that has the terminal


class Node(BaseModel):
    name: str
    address: str
    ranks: int
    gpus: list[int] = []  # These are the job's GPUs to use on this node. An empty list means all.


class AttemptSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    experiment_id: int
    trial_id: int
    attempt: int
    config: ExperimentConfig
    hparams: dict[str, Any]
    seed: int
    number: int | None = None  # The trial's place in its search. Release 0.1.0 left it out.
    reseeds: bool = False  # An attached loop mixes the trial's seed into the script's own.
    threads: int
    on_gpu: bool
    code: Path  # the folder that the trial runs in
    snapshot: Path | None = None  # `code` is filled from this folder. It is None for a script that runs by itself.
    code_archive: Path
    code_version: int = 1
    storage: Path
    tensorboard: Path
    checkpoints: list[Path]  # The trial resumes from one of these, which are listed furthest first.
    script_checkpoints: list[Path] = []  # those that a script stored through the Core API
    start: InitialCheckpoint | None  # The trial starts from this while it has no checkpoint of its own.
    dry_run: DryRun | None = None
    replay: Replay | None = None
    branch: Branch | None = None  # in a fork
    git: GitState | None = None
    rungs: list[int] = []  # The searcher judges the trial at these positions, in the searcher's unit.
    rungs_cleared: int = 0
    restarts: int = 0  # how many the trial has had
    restart_state: RestartState = RestartState()
    nodes: list[Node] = []  # On a cluster, the job fills these in once it has started.
    # With an object store, `storage` only stages the files.
    upload_to: Remote | None = None
    downloads: dict[str, Remote] = {}  # This locates, by uuid, the checkpoints that are on an object store.

    @property
    def trunk_until(self) -> int | None:
        return self.branch.until if self.branch else None

    @property
    def split_to_score(self) -> str | None:
        return self.dry_run.split if self.dry_run else None

    @property
    def task_id(self) -> str:
        return f"{self.experiment_id}.{self.trial_id}"

    @property
    def home(self) -> Path:
        """The home as it was when the attempt began."""
        return self.tensorboard.parents[3]

    @property
    def folders_written(self) -> list[Path]:
        """The home, and the experiment's folder in `checkpoint_storage` if that is on a disk."""
        return [self.home] if self.storage.parent == self.tensorboard.parent else [self.home, self.storage.parent]

    def write(self, path: Path) -> None:
        replace_durably(path, json.dumps(self.model_dump(), default=str))

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = {"version": UNVERSIONED} | json.loads(uncached(path).read_text())
        check_is_readable(fields["version"], path)
        if "restarts_left" in fields:  # as release 0.1.0 counted them
            fields["restarts"] = fields["config"]["max_restarts"] - fields["restarts_left"]
        return cls.model_validate(fields)
