"""The process that makes one attempt at a trial: `python -m harness.runtime.worker FOLDER LOCK_DESCRIPTOR`."""

import contextlib
import functools
import logging
import os
import sys
from pathlib import Path

import torch

from harness.attempt.events import Ended, EventWriter
from harness.attempt.folder import AttemptFolder
from harness.attempt.log_lines import LOG_PREFIX
from harness.attempt.rank_folder import RankEnding
from harness.attempt.spec import AttemptSpec
from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.storage import Storage
from harness.locks import sign
from harness.runtime.attempt import Attempt
from harness.runtime.backends import open_backend, start_library
from harness.runtime.controller import PyTorchTrialController
from harness.runtime.data.loader_workers import end_leftover_workers
from harness.runtime.failures import ending_for
from harness.runtime.live_trial import build_trial, import_trial_class, new_run
from harness.runtime.ranks.supervisor import Supervisor
from harness.runtime.ranks.team import Team, join
from harness.runtime.reporter import supersede_tensorboard
from harness.runtime.resuming import choose_origin

_log = logging.getLogger("harness")


def work(folder: AttemptFolder) -> bool:
    """Make the attempt, and leave its outcome in the events whatever happens. Returns whether it went well."""
    spec = AttemptSpec.read(folder.spec)
    if spec.config.resources.ranks == 1:
        ending = _work_as_rank(Attempt(folder, spec, rank=0))
        sys.stderr.write(ending.traceback)
        ended = Ended(ending.outcome, ending.message)
    else:
        supervisor = Supervisor(folder, spec)
        if (rank := supervisor.fork()) is not None:
            folder.rank(rank).write_ending(_work_as_rank(Attempt(folder, spec, rank)))
            return True
        ended = supervisor.watch()
    sys.stderr.flush()
    EventWriter(folder.events).emit(ended)
    return ended.outcome not in ("failed", "broken")


def _work_as_rank(attempt: Attempt) -> RankEnding:
    _log_to_stderr(logging.WARNING if attempt.rank else logging.INFO)
    attempt.pause_on_signals()
    try:
        ending = RankEnding("completed" if _run_trial(attempt) else "paused")
    except BaseException as error:
        ending = ending_for(error, attempt.has_started)
    sys.stdout.flush()
    end_leftover_workers()
    return ending


def _run_trial(attempt: Attempt) -> bool:
    spec, ranks = attempt.spec, attempt.spec.config.resources.ranks
    torch.set_num_threads(spec.threads)
    os.chdir(spec.code)
    sys.path.insert(0, str(spec.code))
    saving_rank = spec.config.checkpoint_storage.save_on_rank
    # Joined before the trial's module is imported, since that may ask for its rank.
    team = Team() if ranks == 1 else join(attempt.folder.rendezvous, attempt.rank, ranks, _device(attempt), saving_rank)
    device = start_library(spec.config, team, _device(attempt))
    trial_class = import_trial_class(spec.config.entrypoint)
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")  # unless the trial did
    if team.files.is_direct:
        Storage(spec.storage).check_writable()
    # Chosen before the trial is built, since the trial may ask where it starts.
    with team.files.reading():
        origin = choose_origin(spec, team, attempt.pulse.beat)
    first_batch = origin.likely_batch(spec.config.optimizations.aggregation_frequency) if origin else 0
    backend = open_backend(spec.config, team, device, origin.saved.manifest if origin else None)
    run = new_run(
        spec.config,
        spec.hparams,
        backend,
        seed=spec.seed,
        trial_id=spec.trial_id,
        experiment_id=spec.experiment_id,
        tensorboard=spec.tensorboard / f"rank-{attempt.rank}" if attempt.rank else spec.tensorboard,
        initial_batch=first_batch,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(run.close_tensorboard)
        supersede_tensorboard(run, first_batch + 1 if origin and origin.start is None else 0)
        live = build_trial(trial_class, run, backend)
        attempt.pulse.beat()
        run.initial_batch = origin.position(run).count if origin else 0
        if run.initial_batch_was_read and run.initial_batch != first_batch:
            raise CheckpointError(
                f"The trial needs its first batch in __init__. Give it: --at-batch {run.initial_batch}."
            )
        stack.callback(live.callbacks.shut_down)
        stack.push(attempt.announce_failure)
        live.callbacks.call("on_trial_startup", run.initial_batch, origin.name if origin else None)
        is_finished = PyTorchTrialController(live, attempt).run(origin)
    team.runtime.allgather(None)  # a rank that left would break the connections of those still in their hooks
    return is_finished


@functools.cache
def _device(attempt: Attempt) -> torch.device:
    if attempt.spec.on_gpu and torch.cuda.is_available():
        torch.cuda.set_device(attempt.rank)  # the trial's GPUs are the only ones visible
        return torch.device("cuda", attempt.rank)
    if attempt.spec.on_gpu:
        _log.warning("This trial has a GPU slot, but torch %s cannot use it. Training on the CPU.", torch.__version__)
    return torch.device("cpu")


def _log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{LOG_PREFIX}%(message)s"))
    for logger in map(logging.getLogger, ("harness", "trial_api")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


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
    sys.exit(0 if work(attempt_folder) else 1)
