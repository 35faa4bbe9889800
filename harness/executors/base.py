"""What the scheduler and the service ask of an executor. The defaults suit one whose attempts are plain processes."""

import abc
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.records import AttemptRecord, ExperimentRecord, Launch
from harness.store.home import Home

MOST_SLOTS = 4096
LOST_WITH_THE_SCHEDULER = Ended("paused", "The worker and the scheduler both went down, which spends no restart.")


@dataclass(frozen=True)
class Exit:
    """What an executor knows of an attempt's end."""

    ending: Ended  # counts only if the attempt reported none of its own
    has_successor: bool = False  # its job has begun the next attempt by itself
    why_paused: str | None = None  # set if the whole experiment is to pause


class Foreground:
    """What `harness run` does for an executor while it follows an experiment. By default that is nothing."""

    is_redundant = False  # another copy of this command does the work
    warning_signals: tuple[int, ...] = ()  # These signals announce a time limit.

    @property
    def is_out_of_time(self) -> bool:
        return False

    def yields_to(self, running: Launch) -> bool:
        """Return whether to leave in place the launch of another `harness run` that follows the same experiment."""
        return running.allocation is not None

    def look_after(self, experiment: ExperimentRecord, attempts: Callable[[], Sequence[AttemptFolder]]) -> None:
        """Do what the experiment's running attempts need from this process. It is called several times a second."""

    def requeue_if_interrupted(self, was_warned: bool, say: Callable[[str], None]) -> bool:
        """Arrange for a paused experiment to go on, if the cluster paused it. Return whether that was the case."""
        return False


class Executor(abc.ABC):
    name: ClassVar[str]
    # This is true if attempts run in batch jobs, which may wait in a queue, be requeued, and go on without a scheduler.
    runs_jobs: ClassVar[bool] = False

    # Any process may call the class methods below. They need no scheduler.

    @classmethod
    @abc.abstractmethod
    def launch_for(cls, config: ExperimentConfig, home: Home, in_foreground: bool) -> Launch | None:
        """Return the launch of an experiment that this process submits, or None if it is for another executor.

        It raises InputError if such a trial could never start.
        """

    @classmethod
    def foreground(cls, launch: Launch) -> Foreground:
        return Foreground()

    @classmethod  # noqa: B027
    def check_can_run_in_background(cls, experiment: ExperimentRecord, config: ExperimentConfig) -> None:
        """Raise InputError if an experiment that began on this executor has nowhere to go on with that config."""

    @classmethod
    @abc.abstractmethod
    def has_started(cls, folder: AttemptFolder) -> bool:
        """Return whether this executor was given the attempt."""

    @classmethod
    @abc.abstractmethod
    def may_be_running(cls, folder: AttemptFolder) -> bool:
        """Return False only if the attempt's files show that it is over."""

    @classmethod
    def job_id(cls, folder: AttemptFolder) -> int | None:
        return None

    @classmethod
    def is_queued(cls, folder: AttemptFolder, attempt: AttemptRecord) -> bool:
        return False

    @classmethod
    def waiting_for(cls, folder: AttemptFolder) -> str | None:
        """Return why the attempt's job does not run, as the scheduler last saw it."""
        return None

    @classmethod
    def has_successor(cls, folder: AttemptFolder) -> bool:
        """Return whether the attempt's job has begun the next attempt by itself."""
        return False

    @classmethod
    def take_over_checkpoints(cls, folder: AttemptFolder, offset: int) -> set[str]:
        """Stop the job from deleting the checkpoints before that offset in the events. Return those it has deleted."""
        return set()

    @classmethod  # noqa: B027
    def forget_variables(cls, folder: AttemptFolder) -> None:
        """Remove the submitter's variables from the files of an attempt that is over."""

    # The scheduler calls these. Attempts outlive it, so it may ask about one that an earlier scheduler started.

    @abc.abstractmethod
    def start(
        self, folder: AttemptFolder, spec: AttemptSpec, launch: Launch, variables: Mapping[str, str], slots: list[str]
    ) -> None: ...

    def is_due(self, folder: AttemptFolder) -> bool:
        """Return whether to look at the attempt now. An executor may spread the looks out to spare a shared disk."""
        return True

    @abc.abstractmethod
    def is_alive(self, folder: AttemptFolder) -> bool:
        """Return whether the attempt may still report. After False, the events that are read next are its last."""

    def sample_usage(self, folder: AttemptFolder, slots: list[str]) -> None:
        """See to it that a live attempt is sampled. A batch job does that by itself."""
        return

    def ask_to_stop(self, folder: AttemptFolder) -> None:
        folder.request_stop()

    @abc.abstractmethod
    def kill(self, folder: AttemptFolder) -> None: ...

    @abc.abstractmethod
    def clean_up(self, folder: AttemptFolder, attempt: AttemptRecord) -> Exit:
        """End whatever an attempt that is no longer alive has left running, and return how it ended."""

    def flush(self) -> bool:
        """Begin the calls that were put off, and return whether one that must not be lost is under way."""
        return False

    def has_caught_up(self) -> bool:
        """Return whether it knows what has happened to each attempt that it was asked about."""
        return True

    @abc.abstractmethod
    def close(self) -> None:
        """Release what this object holds. The attempts go on."""


def own_variables() -> dict[str, str]:
    """Return this process's environment, as a worker in another folder can use it."""
    variables = dict(os.environ)
    if search_path := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(p).resolve()) for p in search_path.split(os.pathsep))
    return variables


def requested_slot_count() -> int | None:
    text = os.environ.get("HARNESS_SLOTS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= MOST_SLOTS):
        raise InputError(f"HARNESS_SLOTS is {text!r}. Set it to a whole number from 1 to {MOST_SLOTS}, or unset it.")
    return int(text) if text else None
