"""The files that an attempt has only on Slurm, where it waits to be claimed and its processes may outlive it."""

import contextlib
from pathlib import Path

from harness.executors.slurm.job.folder import JobFolder
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.system.files import exists_uncached, has_appeared

# The checkpoints before the offset in this file are the scheduler's to delete, and the later ones the job's.
INGESTED = "ingested"


def claim(attempt: AttemptFolder) -> bool:
    """Return True to the first process that asks. A job claims an attempt to run it, and the scheduler to cancel it."""
    return attempt.is_first_to("claim")


def is_claimed(attempt: AttemptFolder) -> bool:
    return attempt.was_done("claim")


def successor(attempt: AttemptFolder) -> AttemptFolder:
    """Return where the trial's next attempt is, or will be."""
    return AttemptFolder.in_trial(attempt.trial_folder, attempt.number + 1)


def has_successor(attempt: AttemptFolder) -> bool:
    """Return whether the attempt's own job has begun the next one."""
    # Looking the name up would make NFS remember it as missing. If the next attempt is another job's, Slurm could then
    # not open that job's log on this node. A listing is always fresh, and leaves no such memory.
    if not has_appeared(attempt.path) or successor(attempt).path not in attempt.path.parent.iterdir():
        return False
    job = JobFolder.of(successor(attempt))
    return job is not None and job == JobFolder.of(attempt)


def stack_request(attempt: AttemptFolder) -> Path:
    return attempt.path / "stacks-wanted"


def note_signal(attempt: AttemptFolder) -> None:
    """Note a signal that came from Slurm or the user, and have the trial pause."""
    with contextlib.suppress(OSError):
        (attempt.path / "signalled").touch()
        attempt.request_stop()


def was_signalled(attempt: AttemptFolder) -> bool:
    return exists_uncached(attempt.path / "signalled")


def silent_ending(attempt: AttemptFolder) -> Ended:
    """Return the ending of an attempt that was claimed and reported none."""
    if was_signalled(attempt):
        return Ended("paused", "Slurm ended the job before the trial had saved, which spends no restart.")
    return Ended("failed", "The job ended without a word, as it does when its node fails.")
