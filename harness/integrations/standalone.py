"""What stands in for an experiment when a script is run by itself."""

import json
import logging
import sys
import uuid
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.stores.local import Storage
from harness.config.experiment import ExperimentConfig
from harness.config.loading import config_from
from harness.policy.search.sampling import trial_seed
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Event
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks
from harness.snapshots.code_archive import archive_sources
from harness.store.home import Home
from harness.training.reporting.attempt import Attempt

_log = logging.getLogger("harness")
_SAFETY_CHECKPOINTS_KEPT = 2
_seeds_of_ours: set[int] = set()


class StandaloneAttempt(Attempt):
    """An attempt without a scheduler. It logs its checkpoints itself, and deletes old safety checkpoints."""

    def __init__(self, folder: AttemptFolder, spec: AttemptSpec, rank: int) -> None:
        super().__init__(folder, spec, rank, is_watched=False)
        self._safety: list[str] = []

    def emit(self, event: Event) -> None:
        super().emit(event)
        if isinstance(event, CheckpointSaved) and self.rank == 0:
            _log.info("Checkpoint at batch %d: %s", event.batches, self.latest_saved)
            if event.reason == "safety":
                self._safety.append(event.uuid)
            while len(self._safety) > _SAFETY_CHECKPOINTS_KEPT:
                Storage(self.spec.storage).discard(self._safety.pop(0))


def standalone_config(exp_conf: Mapping[str, Any]) -> ExperimentConfig:
    """Build a config from `data`, `runtime` and `reproducibility`. Only the trial reads the rest of `exp_conf`."""
    taken = {key: plain(exp_conf[key]) for key in ("data", "runtime", "reproducibility") if exp_conf.get(key)}
    return config_from(taken | {"entrypoint": "python", "searcher": {"name": "single", "metric": "none"}})


def plain(values: Any) -> Any:
    return json.loads(json.dumps(values, default=str, skipkeys=True))


def seed_for(config: ExperimentConfig) -> tuple[int, bool]:
    """Return the seed, and whether to seed the generators with it. A script that seeded torch keeps its streams."""
    own = torch.initial_seed()  # torch's own choice has 64 random bits
    if config.reproducibility.experiment_seed is None and own < 2**32 and own not in _seeds_of_ours:
        return own, False
    _seeds_of_ours.add(seed := trial_seed(config, 0))
    return seed, True


def standalone_attempt(config: ExperimentConfig, hparams: Mapping[str, Any], seed: int, ranks: Ranks) -> Attempt:
    """Create the folder and the spec of an attempt outside any experiment. Every rank must call this."""
    name, seed = ranks.broadcast((f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}", seed))
    folder = AttemptFolder(Home.open().standalone / name)
    folder.path.mkdir(parents=True, exist_ok=True)
    script = getattr(sys.modules["__main__"], "__file__", None)
    spec = AttemptSpec(
        experiment_id=0,
        trial_id=0,
        attempt=1,
        config=config,
        hparams=plain(dict(hparams)),
        seed=seed,
        threads=torch.get_num_threads(),
        on_gpu=torch.cuda.is_available(),
        code=Path(script).resolve().parent if script and "-packages" not in script else Path.cwd(),
        code_archive=folder.path / "code.zip",
        storage=folder.path / "checkpoints",
        tensorboard=folder.path / "tensorboard",
        checkpoints=[],
        start=None,
    )
    return StandaloneAttempt(folder, spec, ranks.rank)


def archive_code(spec: AttemptSpec) -> None:
    """Archive the modules beside the script, and only imported ones below it, since its folder may be all of `~`."""
    imported = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    files = {*spec.code.glob("*.py"), *(Path(file) for file in imported if isinstance(file, str))}
    files = {file for file in files if file.suffix == ".py" and file.is_relative_to(spec.code) and file.is_file()}
    own = (file for file in files if "-packages" not in str(file) and not file.is_relative_to(f"{sys.base_prefix}/lib"))
    archive_sources({str(file.relative_to(spec.code)): file for file in own}, spec.config.secrets, spec.code_archive)
