"""Turns what any one rank is asked to do into what all of them do, at the same step."""

from typing import Any

import torch
import torch.distributed as dist

from harness.ranks import Ranks
from harness.training.distributed.process_groups import GroupRanks
from harness.training.sequencer import Requests
from trial_api._runtime import Run


class PauseVote:
    def __init__(self, ranks: Ranks, asked: Requests, run: Run) -> None:
        self._group = ranks.group if isinstance(ranks, GroupRanks) else None
        self._asked = asked
        self._run = run
        self.requests = asked if self._group is None else Requests()
        self._vote: tuple[torch.Tensor, Any] | None = None

    def after_step(self) -> None:
        """Count the previous step's vote and cast a new one. A vote has a whole step to arrive, so no rank waits."""
        if self._group is not None:
            if self._vote is not None:
                self._count()
            self._cast()

    def settle(self) -> None:
        """Vote and wait for the result. Call it between workloads, where the ranks wait for each other anyway."""
        if self._group is not None:
            self.after_step()
            self._run.stop_requested = self._count()

    def _cast(self) -> None:
        flags = self._asked.pause, self._asked.safety_checkpoint, self._run.stop_requested
        ballot = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        self._vote = ballot, dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group, async_op=True)

    def _count(self) -> bool:
        assert self._vote is not None
        (ballot, work), self._vote = self._vote, None
        work.wait()
        self.requests.pause, self.requests.safety_checkpoint, stops = map(bool, ballot.tolist())
        return stops
