"""Turns what any one rank is asked to do into what all of them do, at the same step."""

import time
from typing import Any

import torch
import torch.distributed as dist

from harness.ranks import Ranks
from harness.training.distributed.process_groups import GroupRanks
from harness.training.sequencer import Requests
from trial_api._runtime import Run

_SECONDS_BETWEEN_VOTES = 0.5
_MOST_STEPS_BETWEEN_VOTES = 16  # Steps may turn slow at any time.


def steps_between_votes(seconds_per_step: float, steps_so_far: int) -> int:
    """Return the steps until the next vote. On a small model, one in every step would cost a tenth of the time."""
    steps = int(_SECONDS_BETWEEN_VOTES / max(seconds_per_step, 1e-6))
    return max(min(steps, steps_so_far // _MOST_STEPS_BETWEEN_VOTES, _MOST_STEPS_BETWEEN_VOTES), 1)


class PauseVote:
    def __init__(self, ranks: Ranks, asked: Requests, run: Run) -> None:
        self._group = ranks.group if isinstance(ranks, GroupRanks) else None
        self._asked = asked
        self._run = run
        self.requests = asked if self._group is None else Requests()
        self._vote: tuple[torch.Tensor, Any] | None = None
        self._steps = self._cast_after = self._next_after = 0  # the steps so far, and those at the last and next votes
        self._cast_at, self._seconds_per_step = time.monotonic(), _SECONDS_BETWEEN_VOTES

    def after_step(self) -> None:
        """Count the last step's vote, and cast one if it is due. It has a whole step to arrive, so no rank waits."""
        if self._group is not None:
            self._steps += 1
            if self._vote is not None:
                self._count()
            if self._steps >= self._next_after:
                self._cast()

    def settle(self) -> None:
        """Vote and wait for the result. Call it between workloads, where the ranks wait for each other anyway."""
        if self._group is not None:
            if self._vote is not None:
                self._count()
            self._cast()
            self._run.stop_requested = self._count()

    def _cast(self) -> None:
        """Send this rank's requests with its pace, so that all ranks work out the same step for the next vote."""
        now = time.monotonic()
        if self._steps > self._cast_after:
            self._seconds_per_step = (now - self._cast_at) / (self._steps - self._cast_after)
        self._cast_at, self._cast_after = now, self._steps
        entries = self._asked.pause, self._asked.safety_checkpoint, self._run.stop_requested, self._seconds_per_step
        ballot = torch.tensor(entries, dtype=torch.float32, device="cpu")
        self._vote = ballot, dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group, async_op=True)

    def _count(self) -> bool:
        assert self._vote is not None
        (ballot, work), self._vote = self._vote, None
        work.wait()
        *flags, seconds_per_step = ballot.tolist()
        self._next_after = self._cast_after + steps_between_votes(seconds_per_step, self._steps)
        self.requests.pause, self.requests.safety_checkpoint, stops = map(bool, flags)
        return stops
