"""Starts one machine's ranks as children of the process that supervises them."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterable

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.exits import ExitWatch
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.supervision.signals import PAUSE_SIGNALS
from harness.system.memory import peak_of
from harness.worker.command.endings import ending_of_command
from harness.worker.hangs import STACK_SIGNAL, answer_with_stacks
from harness.worker.log_relay import LogRelay
from harness.worker.supervisor import Rank, Supervisor

_ANSWER_SECONDS = 1


class ForkedRanks(Supervisor):
    def __init__(self, folder: AttemptFolder, spec: AttemptSpec, numbers: Iterable[int]) -> None:
        super().__init__(spec, [Rank(number, folder.rank(number)) for number in numbers], LogRelay(sys.stderr))
        self._folder = folder
        self._pids: dict[int, int] = {}
        self._exit_watch = ExitWatch()

    def fork(self) -> int | None:
        """Fork the ranks. Return the rank's number in each child, and None in the supervisor.

        Forking spares each rank the import of torch. It is safe while no op has run and no device is open.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)  # until each process has its handlers
        lifeline, our_end = os.pipe()
        pipes = {}
        for rank in self._ranks:
            rank.folder.path.mkdir(parents=True, exist_ok=True)
            pipes[rank.number], ranks_end = os.pipe()
            if not (pid := os.fork()):
                self._connect_streams(rank.number, ranks_end)
                for descriptor in (our_end, ranks_end, *pipes.values()):
                    os.close(descriptor)
                answer_with_stacks(rank.folder)
                die_with_parent(lifeline)
                return rank.number
            os.close(ranks_end)
            self._pids[rank.number] = pid
        for number, pipe in pipes.items():
            self._relay.follow(pipe, number)
        for pause_signal in PAUSE_SIGNALS:
            signal.signal(pause_signal, lambda *_: self._folder.request_stop())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
        return None

    def _connect_streams(self, rank: int, pipe: int) -> None:
        """Send a rank's output to its supervisor. In a replay, one rank keeps the terminal, for the debugger."""
        if (replay := self._spec.replay) is not None:
            if rank == replay.rank:
                return
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.environ["PYTHONBREAKPOINT"] = "0"
        for standard in (1, 2):
            os.dup2(pipe, standard)

    def _refresh(self) -> None:
        for rank in self._ranks:
            ended = os.wait4(self._pids[rank.number], os.WNOHANG) if rank.is_alive else None
            rank.ending = rank.ending or rank.folder.read_ending()
            if ended and ended[0]:
                code, rank.is_alive = os.waitstatus_to_exitcode(ended[1]), False
                if self._spec.config.entry.is_a_command:
                    rank.ending = rank.ending or ending_of_command(rank.folder, code)
                how = self._exit_watch.describe("It", code, peak_of(ended[2]))
                rank.ending = rank.ending or RankEnding("failed", how, is_silent=True)

    def _living(self) -> dict[int, Rank]:
        return {self._pids[rank.number]: rank for rank in self._ranks if rank.is_alive}

    def _kill_all(self) -> None:
        for pid in self._living():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _have_stacks_dumped(self) -> None:
        for pid in self._living():
            os.kill(pid, STACK_SIGNAL)
        time.sleep(_ANSWER_SECONDS)
        if silent := [pid for pid, rank in self._living().items() if not rank.stacks]:
            # A stopped rank answers once it is woken, and the others must not train on with it.
            for pid in self._living():
                os.kill(pid, signal.SIGCONT if pid in silent else signal.SIGSTOP)
            time.sleep(_ANSWER_SECONDS)


def die_with_parent(lifeline: int) -> None:
    """Kill this process when its parent dies. `lifeline` is a pipe whose other end only the parent has."""

    def die_with_the_parent() -> None:
        os.read(lifeline, 1)  # returns when the other end is closed
        end = os.killpg if os.getpgrp() == os.getpid() else os.kill  # with the command that it may be running
        end(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_the_parent, name="lifeline", daemon=True).start()
