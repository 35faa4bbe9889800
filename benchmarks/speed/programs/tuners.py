"""A search over the tiny model under another tuner: `python -m programs.tuners NAME TRIALS EPOCHS FOLDER`."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any


def _train(epochs: int) -> float:
    from programs.bare import BareLoop  # Ray's driver needs no torch.

    return BareLoop().train(epochs)


def ray_tune(trials: int, epochs: int, folder: Path) -> None:
    """Reuse the actors, as Ray's guide advises for short trials. They save no checkpoint."""
    ray: Any = importlib.import_module("ray")
    tune: Any = importlib.import_module("ray.tune")
    os.environ |= {"PYTHONPATH": str(Path.cwd()), "RAY_USAGE_STATS_ENABLED": "0"}
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        results = tune.Tuner(
            lambda _: {"loss": _train(epochs)},
            tune_config=tune.TuneConfig(num_samples=trials, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
        ).fit()
    finally:
        ray.shutdown()
    if results.num_terminated != trials:
        sys.exit(f"Ray Tune finished {results.num_terminated} of {trials} trials.")


def optuna(trials: int, epochs: int, folder: Path) -> None:
    """Run the trials in this process, for a study that another process shares. They save no checkpoint."""
    library: Any = importlib.import_module("optuna")
    journal = library.storages.JournalStorage(library.storages.journal.JournalFileBackend(str(folder / "journal")))
    study = library.create_study(
        storage=journal, study_name="tiny", sampler=library.samplers.RandomSampler(), load_if_exists=True
    )
    study.optimize(lambda _: _train(epochs), n_trials=trials)


if __name__ == "__main__":
    {"Ray Tune": ray_tune, "Optuna": optuna}[sys.argv[1]](int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
