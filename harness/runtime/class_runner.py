"""An attempt at a trial whose entrypoint is a class."""

import contextlib
import logging
import os
import sys

import torch

from harness.attempt.events import Ended
from harness.attempt.folder import AttemptFolder
from harness.attempt.log_lines import log_to_stderr
from harness.attempt.rank_folder import RankEnding
from harness.attempt.spec import AttemptSpec
from harness.ranks import Place
from harness.runtime.attempt import Attempt
from harness.runtime.data.loader_workers import end_leftover_workers
from harness.runtime.live_trial import import_trial_class
from harness.runtime.ranks.forking import ForkedRanks
from harness.runtime.ranks.stores import file_store, network_store
from harness.runtime.ranks.team import Team, join
from harness.runtime.schedule import Schedule
from harness.runtime.session import Session, device_for

_for_the_rest_of_the_process = contextlib.ExitStack()


def run_class(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    """Returns None in each of several ranks, which leave their outcomes to their supervisor."""
    size = spec.config.resources.ranks
    if size == 1:
        ending = work_as_rank(folder, spec, Place())
        sys.stderr.write(ending.traceback)
        return Ended(ending.outcome, ending.message)
    supervisor = ForkedRanks(folder, spec, range(size))
    if (rank := supervisor.fork()) is None:
        return supervisor.watch()
    folder.rank(rank).write_ending(work_as_rank(folder, spec, Place(rank, size, rank, size)))
    return None


def work_as_rank(folder: AttemptFolder, spec: AttemptSpec, place: Place) -> RankEnding:
    attempt = Attempt(folder, spec, place.rank, is_watched=place.size > 1)
    log_to_stderr(logging.WARNING if place.rank else logging.INFO)
    _for_the_rest_of_the_process.enter_context(attempt.pausing_on_signals())
    try:
        ending = RankEnding("completed" if _run_trial(attempt, place) else "paused")
    except BaseException as error:
        ending = attempt.ending_for(error)
    sys.stdout.flush()
    end_leftover_workers()
    return ending


def _run_trial(attempt: Attempt, place: Place) -> bool:
    spec = attempt.spec
    torch.set_num_threads(spec.threads)
    os.chdir(spec.code)
    sys.path.insert(0, str(spec.code))
    device, saving_rank = device_for(spec.on_gpu, place.local_rank), spec.config.checkpoint_storage.save_on_rank
    # Joined before the trial's module is imported, since that may ask for its rank.
    team, notice = Team(), attempt.folder.rendezvous
    if place.size > 1:
        team = join(network_store(notice, place) if spec.nodes else file_store(notice), place, device, saving_rank)
    session = Session(attempt, team, device)
    trial_class = import_trial_class(spec.config.entry.trial_class or "")
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")  # unless the trial did
    context = session.open()
    with contextlib.closing(session):
        return session.train(trial_class(context), Schedule.of(spec.config))
