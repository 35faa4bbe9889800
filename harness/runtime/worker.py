"""The process that makes one attempt at a trial: `python -m harness.runtime.worker FOLDER LOCK_DESCRIPTOR`."""

import contextlib
import logging
import os
import sys
from pathlib import Path

import torch

from harness.attempt.events import Ended
from harness.attempt.folder import AttemptFolder
from harness.attempt.log_lines import LOG_PREFIX
from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.storage import Storage
from harness.locks import sign
from harness.runtime.attempt import Attempt
from harness.runtime.controller import PyTorchTrialController
from harness.runtime.data.loader_workers import end_leftover_workers
from harness.runtime.failures import ending_for, users_traceback
from harness.runtime.live_trial import build_trial, import_trial_class, new_run
from harness.runtime.reporter import supersede_tensorboard
from harness.runtime.resuming import choose_origin

_log = logging.getLogger("harness")


def work(folder: AttemptFolder) -> Ended:
    """Make the attempt, and leave its outcome in the events whatever happens."""
    _log_to_stderr()
    attempt = Attempt(folder)
    attempt.pause_on_signals()
    try:
        ended = Ended("completed" if _run_trial(attempt) else "paused")
    except BaseException as error:
        sys.stderr.write(users_traceback(error))
        ended = ending_for(error, attempt.has_started)
    sys.stdout.flush()
    sys.stderr.flush()
    attempt.events.emit(ended)
    end_leftover_workers()
    return ended


def _run_trial(attempt: Attempt) -> bool:
    spec = attempt.spec
    torch.set_num_threads(spec.threads)
    os.chdir(spec.code)
    sys.path.insert(0, str(spec.code))
    trial_class = import_trial_class(spec.config.entrypoint)
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")  # unless the trial did
    Storage(spec.storage).check_writable()
    # Chosen before the trial is built, since the trial may ask where it starts.
    origin = choose_origin(spec)
    first_batch = origin.likely_batch(spec.config.optimizations.aggregation_frequency) if origin else 0
    run = new_run(
        spec.config,
        spec.hparams,
        _device(spec.on_gpu),
        seed=spec.seed,
        trial_id=spec.trial_id,
        experiment_id=spec.experiment_id,
        tensorboard=spec.tensorboard,
        initial_batch=first_batch,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(run.open_tensorboard().close)
        supersede_tensorboard(run, first_batch + 1 if origin and origin.start is None else 0)
        live = build_trial(trial_class, run)
        run.initial_batch = origin.position(run).count if origin else 0
        if run.initial_batch_was_read and run.initial_batch != first_batch:
            raise CheckpointError(
                f"The trial needs its first batch in __init__. Give it: --at-batch {run.initial_batch}."
            )
        stack.callback(live.callbacks.shut_down)
        live.callbacks.call("on_trial_startup", run.initial_batch, origin.name if origin else None)
        return PyTorchTrialController(live, attempt).run(origin)


def _device(on_gpu: bool) -> torch.device:
    if on_gpu and torch.cuda.is_available():
        return torch.device("cuda", 0)  # the slot's GPU is the only one visible
    if on_gpu:
        _log.warning("This trial has a GPU slot, but torch %s cannot use it. Training on the CPU.", torch.__version__)
    return torch.device("cpu")


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{LOG_PREFIX}%(message)s"))
    for logger in map(logging.getLogger, ("harness", "trial_api")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


def _keep_lock_to_ourselves(descriptor: int) -> None:
    """The lock says that this process lives, so its children must not hold it."""
    sign(descriptor, os.getpid())  # in case the scheduler died before it could
    os.set_inheritable(descriptor, False)
    held = [descriptor]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)


if __name__ == "__main__":
    _keep_lock_to_ourselves(int(sys.argv[2]))
    attempt_folder = AttemptFolder(Path(sys.argv[1]))
    del sys.argv[1:]  # a trial may parse them
    sys.exit(1 if work(attempt_folder).outcome in ("failed", "broken") else 0)
