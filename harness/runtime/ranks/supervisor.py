"""The worker of a trial with several ranks: it forks them, watches them, and tells how the attempt ended."""

import os
import signal
import sys
import threading
import time
from dataclasses import dataclass

from harness.attempt.events import Ended
from harness.attempt.exits import describe_exit
from harness.attempt.folder import AttemptFolder
from harness.attempt.log_lines import LOG_PREFIX, tagged
from harness.attempt.rank_folder import RankEnding, RankFolder
from harness.attempt.signals import PAUSE_SIGNALS
from harness.attempt.spec import AttemptSpec
from harness.runtime.commands.endings import ending_of_command
from harness.runtime.ranks.hangs import STACK_SIGNAL, HangDetector, answer_with_stacks
from harness.runtime.ranks.log_relay import LogRelay

GRACE_SECONDS = 10  # from one rank's failure until the others are killed; time for their shutdown hooks
_EXIT_SECONDS = 30  # for exit handlers, once every rank has its outcome
_TICK_SECONDS = 0.05
_ANSWER_SECONDS = 1


@dataclass
class _Rank:
    number: int
    pid: int
    folder: RankFolder
    runs_a_command: bool
    ending: RankEnding | None = None
    is_alive: bool = True

    def refresh(self) -> None:
        pid, status = os.waitpid(self.pid, os.WNOHANG) if self.is_alive else (0, 0)
        self.ending = self.ending or self.folder.read_ending()
        if pid:
            self.is_alive = False
            # Dated before all else: it is noticed later than the errors that it causes.
            code = os.waitstatus_to_exitcode(status)
            silent = RankEnding("failed", describe_exit("It", code), at=0)
            self.ending = self.ending or (self.runs_a_command and ending_of_command(self.folder, code)) or silent

    @property
    def stacks(self) -> str:
        dump = self.folder.stacks.read_text(errors="replace") if self.folder.stacks.exists() else ""
        return "\n".join(thread for thread in dump.split("\n\n") if "die_with_the_supervisor" not in thread)

    @property
    def has_failed(self) -> bool:
        return self.ending is not None and self.ending.outcome not in ("completed", "paused", "held")


class Supervisor:
    def __init__(self, folder: AttemptFolder, spec: AttemptSpec) -> None:
        self._folder = folder
        self._spec = spec
        self._runs_a_command = spec.config.entry.trial_class is None
        self._ranks: list[_Rank] = []
        self._pipes: list[int] = []

    def fork(self) -> int | None:
        """Returns in each rank with its number, and in the supervisor with None.

        Forking spares each rank the import of torch. It is safe while no op has run and no device is open.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)  # until each process has its handlers
        lifeline, our_end = os.pipe()
        for number in range(self._spec.config.resources.ranks):
            folder = self._folder.rank(number)
            folder.path.mkdir(parents=True, exist_ok=True)
            pipe, ranks_end = os.pipe()
            self._pipes.append(pipe)
            if not (pid := os.fork()):
                for descriptor in (our_end, *self._pipes):
                    os.close(descriptor)
                _become_rank(folder, ranks_end, lifeline)
                return number
            os.close(ranks_end)
            self._ranks.append(_Rank(number, pid, folder, self._runs_a_command))
        for pause_signal in PAUSE_SIGNALS:
            signal.signal(pause_signal, lambda *_: self._folder.request_stop())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
        return None

    def watch(self) -> Ended:
        """Returns once every rank is gone."""
        relay = LogRelay(self._pipes)
        try:
            hang = self._wait(relay)
        finally:
            for rank in (rank for rank in self._ranks if rank.is_alive):
                os.kill(rank.pid, signal.SIGKILL)
                os.waitpid(rank.pid, 0)
            relay.finish()
        return hang or self._verdict()

    def _wait(self, relay: LogRelay) -> Ended | None:
        timeout = self._spec.config.runtime.hang_timeout_seconds
        detector, deadline = HangDetector([rank.folder for rank in self._ranks], timeout), None
        while any(rank.is_alive for rank in self._ranks) and (deadline is None or time.monotonic() < deadline):
            next_tick = time.monotonic() + _TICK_SECONDS
            while (left := next_tick - time.monotonic()) > 0:
                relay.pump(left)
            for rank in self._ranks:
                rank.refresh()
            if deadline is not None:
                continue
            if any(rank.has_failed for rank in self._ranks):
                deadline = time.monotonic() + GRACE_SECONDS
            elif all(rank.ending for rank in self._ranks):
                deadline = time.monotonic() + _EXIT_SECONDS
            elif self._has_pulses() and (subject := detector.what_hangs()):
                self._show_stacks()
                return Ended(
                    "failed",
                    f"{subject} made no progress for {timeout:g} seconds, and the log has each rank's stack. "
                    "If it was only slow, raise runtime.hang_timeout_seconds.",
                )
        return None

    def _has_pulses(self) -> bool:
        """A command has one only while a Trainer fits."""
        return not self._runs_a_command or any(rank.folder.pulse.exists() for rank in self._ranks)

    def _show_stacks(self) -> None:
        alive = [rank for rank in self._ranks if rank.is_alive]
        for rank in alive:
            os.kill(rank.pid, STACK_SIGNAL)
        time.sleep(_ANSWER_SECONDS)
        if silent := [rank for rank in alive if not rank.stacks]:
            for rank in alive:  # a stopped one answers once it is woken, and the others must not train on with it
                os.kill(rank.pid, signal.SIGCONT if rank in silent else signal.SIGSTOP)
            time.sleep(_ANSWER_SECONDS)
        for rank in alive:
            _show(rank, f"{LOG_PREFIX}Where rank {rank.number} hangs:\n{rank.stacks or 'It does not answer a signal.'}")

    def _verdict(self) -> Ended:
        failures = [(rank, rank.ending) for rank in self._ranks if rank.ending and rank.has_failed]
        if not failures:
            outcomes = {rank.ending.outcome for rank in self._ranks if rank.ending}
            return Ended("held" if "held" in outcomes else "paused" if "paused" in outcomes else "completed")
        (rank, first), *others = sorted(failures, key=lambda each: (each[1].lost_a_peer, each[1].at))
        _show(rank, first.traceback)
        for other, ending in others:
            if not ending.lost_a_peer and ending.message != first.message:
                _show(other, f"{LOG_PREFIX}This rank failed as well. {ending.message}")
        on_all = sum(ending.message == first.message for _, ending in failures) == len(self._ranks)
        return Ended(first.outcome, first.message if on_all else f"Rank {rank.number}: {first.message}")


def _show(rank: _Rank, text: str) -> None:
    sys.stderr.write("".join(f"{tagged(rank.number, line)}\n" for line in text.splitlines()))


def _become_rank(folder: RankFolder, output: int, lifeline: int) -> None:
    for standard in (1, 2):
        os.dup2(output, standard)
    os.close(output)
    answer_with_stacks(folder)

    def die_with_the_supervisor() -> None:
        os.read(lifeline, 1)  # returns when the other end is closed
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_the_supervisor, name="lifeline", daemon=True).start()
