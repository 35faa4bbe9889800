"""Trials of which one rank fails or stops."""

import os
import signal
import time

from faults import before_each_call
from noisy import first_time, note, rank
from ranks import Calm, Everything

from trial_api import InvalidHP


class Troubled(Everything):
    """Rank `plan.rank` meets `plan.trouble` once: in batch 6, or in the background save at batch 8."""

    def after_optimizer(self):
        super().after_optimizer()
        self.batches = 0
        if self.plan.get("in_save"):
            before_each_call(lambda name: self.batches >= 8 and self.meet_trouble())

    def follow_plan(self, batches):
        self.batches = batches
        if batches == 6 and "trouble" in self.plan:
            super().follow_plan(6)
            if not self.plan.get("in_save"):
                self.meet_trouble()

    def meet_trouble(self):
        if rank() != self.plan["rank"] or not first_time("trouble"):
            return
        match self.plan["trouble"]:
            case "raise":
                raise RuntimeError("the first cause")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(3600)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "orphan":
                note("pids", os.getpid())
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(3600)


class Rejects(Calm):
    def follow_plan(self, batches):
        if batches == 3 and rank() in self.plan["ranks"]:
            raise InvalidHP("too steep")


class StopsOnOneRank(Calm):
    def follow_plan(self, batches):
        if batches == 3 and rank() == 1:
            self.context.set_stop_requested(True)


class OutlastsAFailure(Calm):
    def follow_plan(self, batches):
        if rank() == 1:
            raise RuntimeError("the first cause")
        time.sleep(3600)
