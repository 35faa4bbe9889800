"""Which checkpoint an attempt resumes from, and what has changed since it was saved."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.attempt.spec import AttemptSpec
from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.formats.native import NativeCheckpoint
from harness.checkpoint.manifest import Manifest
from trial_api._run import Run

_log = logging.getLogger("harness")


def newest_intact(candidates: Sequence[Path]) -> NativeCheckpoint | None:
    """None only if there are no candidates: a trial that has saved never quietly starts from zero."""
    faults = []
    for path in candidates:
        try:
            checkpoint = NativeCheckpoint(path)
        except DamagedCheckpoint as error:
            faults.append(error)
            continue
        for fault in faults:
            _log.warning("Falling back to an earlier checkpoint, because %s.", fault)
        return checkpoint
    if faults:
        listed = "".join(f"  {fault}\n" for fault in faults)
        raise CheckpointError(
            f"Every checkpoint of this trial is damaged:\n{listed}"
            "Put one back from a copy and continue the experiment, or start again with `harness run --fresh`."
        )
    return None


def changed_circumstances(saved: Manifest, counters: Mapping[str, Any], spec: AttemptSpec, run: Run) -> Iterator[str]:
    conditions = {
        "device": (saved.runtime.device, run.backend.device.type),
        "thread count": (saved.runtime.threads, torch.get_num_threads()),
        "torch version": (saved.runtime.torch, str(torch.__version__)),
        "epoch length": (counters["epoch_length"], run.epoch_length),
    }
    for name, (before, now) in conditions.items():
        if before != now:
            yield f"The {name} was {before} and is now {now}, so results may differ from an uninterrupted run's."
    for name in saved.hyperparameters | spec.hparams:
        before, now = (json.dumps(values.get(name)) for values in (saved.hyperparameters, spec.hparams))
        if before != now:
            yield (
                f"Hyperparameter {name} was {before} and is now {now}. "
                "Settings of an optimizer or scheduler keep their saved values."
            )
