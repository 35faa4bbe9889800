"""Runs an attempt at a trial whose entrypoint is a class."""

import contextlib
import logging
import os
import sys

import torch

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.log_lines import log_to_stderr
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.rank_folder import RankEnding
from harness.ranks import RankInfo
from harness.training.data.loader_workers import end_leftover_workers
from harness.training.device.choice import device_for, following_the_allocators_variable
from harness.training.distributed.process_groups import ProcessGroups, join
from harness.training.distributed.rendezvous import file_store, network_store
from harness.training.live_trial import import_trial_class
from harness.training.reporting.attempt import Attempt
from harness.training.schedule import Schedule
from harness.training.session import Session
from harness.worker.forking import ForkedRanks

_for_the_rest_of_the_process = contextlib.ExitStack()


def run_class(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    """Train and return the outcome. In a forked rank return None, since its supervisor reports the outcome."""
    size = spec.config.resources.ranks
    if size == 1:
        ending = work_as_rank(folder, spec, RankInfo())
        with contextlib.suppress(OSError):  # The log's disk is full.
            sys.stderr.write(ending.traceback)
        return ending.as_event()
    supervisor = ForkedRanks(folder, spec, range(size))
    if (rank := supervisor.fork()) is None:
        return supervisor.watch()
    folder.rank(rank).write_ending(work_as_rank(folder, spec, RankInfo(rank, size, rank, size)))
    return None


def work_as_rank(folder: AttemptFolder, spec: AttemptSpec, place: RankInfo) -> RankEnding:
    attempt = Attempt(folder, spec, place.rank, is_watched=place.size > 1)
    log_to_stderr(place.rank)
    _for_the_rest_of_the_process.enter_context(attempt.pausing_on_signals())
    try:
        ending = RankEnding("completed" if _run_trial(attempt, place) else "paused")
    except BaseException as error:
        attempt.debugger.examine(type(error), error, error.__traceback__)  # It may have come from building the trial.
        ending = attempt.ending_for(error)
    sys.stdout.flush()
    end_leftover_workers()
    return ending


def _run_trial(attempt: Attempt, place: RankInfo) -> bool:
    spec = attempt.spec
    torch.set_num_threads(spec.threads)
    os.chdir(spec.code)
    sys.path.insert(0, str(spec.code))
    device, saving_rank = device_for(spec.on_gpu, place.local_rank), spec.config.checkpoint_storage.save_on_rank
    # The ranks join before the trial's module is imported, since the module may ask for its rank.
    process_groups, rendezvous = ProcessGroups(), attempt.folder.rendezvous
    if place.size > 1:
        store = network_store(rendezvous, place) if spec.nodes else file_store(rendezvous)
        process_groups = join(store, place, device, saving_rank)
    session = Session(attempt, process_groups, device)
    with following_the_allocators_variable(device):
        trial_class = import_trial_class(spec.config.entry.trial_class or "")
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")  # unless the trial did
    context = session.open()
    with contextlib.closing(session):
        return session.train(trial_class(context), Schedule.of(spec.config))
