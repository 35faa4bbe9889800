"""Watches a trial's ranks, and tells how the attempt ended. Subclasses of `Supervisor` start and kill them."""

import abc
import time
from collections.abc import Sequence
from dataclasses import dataclass

from harness.protocol.events import Ended
from harness.protocol.log_lines import LOG_PREFIX
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.heartbeat import GRACE_SECONDS, seconds_between_looks
from harness.protocol.supervision.rank_folder import RankEnding, RankFolder
from harness.system.files import has_appeared
from harness.worker.hangs import HangDetector
from harness.worker.log_relay import LogRelay

_EXIT_SECONDS = 30  # for exit handlers, once every rank has its outcome


@dataclass
class Rank:
    number: int
    folder: RankFolder
    ending: RankEnding | None = None
    is_alive: bool = True

    @property
    def stacks(self) -> str:
        dump = self.folder.stacks.read_text(errors="replace") if has_appeared(self.folder.stacks) else ""
        return "\n".join(thread for thread in dump.split("\n\n") if "die_with_the_parent" not in thread)

    @property
    def has_failed(self) -> bool:
        return self.ending is not None and self.ending.outcome not in ("completed", "paused", "held")


class Supervisor(abc.ABC):
    def __init__(self, spec: AttemptSpec, ranks: Sequence[Rank], relay: LogRelay) -> None:
        self._spec = spec
        self._ranks = ranks
        self._relay = relay
        self.first_cause: RankEnding | None = None

    @abc.abstractmethod
    def _refresh(self) -> None:
        """Update each rank's `ending` and `is_alive`. A rank that is no longer alive must be given an ending."""

    @abc.abstractmethod
    def _kill_all(self) -> None: ...

    @abc.abstractmethod
    def _have_stacks_dumped(self) -> None: ...

    def _is_cut_short(self) -> Ended | None:
        return None

    def _has_heartbeats(self) -> bool:
        """Return whether hangs can be detected. A command has a heartbeat only while a Trainer fits."""
        return not self._spec.config.entry.is_a_command or any(r.folder.heartbeat.exists() for r in self._ranks)

    def watch(self) -> Ended:
        """Wait until every rank is gone, and return the attempt's outcome."""
        try:
            ended = self._wait()
        finally:
            self._kill_all()
            self._relay.finish()
        return ended or self._verdict()

    def _wait(self) -> Ended | None:
        timeout, tick = self._spec.config.runtime.hang_timeout_seconds, seconds_between_looks(self._spec)
        detector, deadline = HangDetector([rank.folder for rank in self._ranks], timeout, tick), None
        while any(rank.is_alive for rank in self._ranks) and not self._is_overdue(deadline):
            next_tick = time.monotonic() + tick
            while (left := next_tick - time.monotonic()) > 0:
                self._relay.pump(left)
            self._refresh()
            if deadline is not None or self._may_be_in_the_debugger():
                continue
            if any(rank.has_failed for rank in self._ranks):
                deadline = time.monotonic() + GRACE_SECONDS
            elif all(rank.ending for rank in self._ranks):
                deadline = time.monotonic() + _EXIT_SECONDS
            elif ended := self._is_cut_short():
                return ended
            elif self._has_heartbeats() and (subject := detector.what_hangs()):
                return self._ending_of_a_hang(subject, timeout)
        return None

    def _may_be_in_the_debugger(self) -> bool:
        replay = self._spec.replay
        return replay is not None and any(each.number == replay.rank and not each.ending for each in self._ranks)

    def _is_overdue(self, deadline: float | None) -> bool:
        """Return whether the ranks' time to end is up. A save that is making progress may finish first."""
        if deadline is None or time.monotonic() < deadline:
            return False
        return not any(rank.folder.seconds_since_saving() < GRACE_SECONDS for rank in self._ranks)

    def _ending_of_a_hang(self, subject: str, timeout: float) -> Ended:
        self._have_stacks_dumped()
        for rank in self._ranks:
            if rank.is_alive:
                stacks = rank.stacks or "It does not answer a signal."
                self._relay.write(rank.number, f"{LOG_PREFIX}Where rank {rank.number} hangs:\n{stacks}".splitlines())
        return Ended(
            "failed",
            f"{subject} made no progress for {timeout:g} seconds, and the log has each rank's stack. "
            "If it was only slow, raise runtime.hang_timeout_seconds.",
        )

    def _verdict(self) -> Ended:
        failures = [(rank, rank.ending) for rank in self._ranks if rank.ending and rank.has_failed]
        if not failures:
            outcomes = {rank.ending.outcome for rank in self._ranks if rank.ending}
            return Ended("held" if "held" in outcomes else "paused" if "paused" in outcomes else "completed")
        # A silent death is noticed later than the errors that it causes.
        failures.sort(key=lambda each: (each[1].lost_a_peer, not each[1].is_silent, each[1].at))
        (rank, first), *others = failures
        self.first_cause = first
        self._relay.write(rank.number, first.traceback.splitlines())
        for other, ending in others:
            if not ending.lost_a_peer and ending.message != first.message:
                self._relay.write(other.number, [f"{LOG_PREFIX}This rank failed as well. {ending.message}"])
        on_all = sum(ending.message == first.message for _, ending in failures) == len(self._ranks)
        is_named = on_all or str(first.message).startswith("Rank ")
        return Ended(first.outcome, first.message if is_named else f"Rank {rank.number}: {first.message}", first.fault)
