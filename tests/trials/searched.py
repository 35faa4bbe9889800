"""Trials for searches and for sharing slots."""

import os
import time
from pathlib import Path

from noisy import HELD, Noisy, first_time, note

from trial_api import InvalidHP


class Scored(Noisy):
    """It trains like any other, and its `score` is the hyperparameter `x`, or NaN, an error or InvalidHP."""

    def before_model(self):
        self.x = self.hparams.get("x", 0)
        self.id = self.context.get_trial_id()
        note("began", self.id, os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"])
        if self.x == "fail":
            raise RuntimeError("this sample fails")
        if self.x == "invalid" or (isinstance(self.x, float) and self.x > self.plan.get("invalid_above", 1e9)):
            raise InvalidHP("out of range")

    def evaluate_batch(self, batch):
        tokens = (self.context.current_train_batch() + 1) * 10
        return {"score": float(self.x), "tokens": tokens, **super().evaluate_batch(batch)}

    def follow_plan(self, batches):
        if batches == self.plan.get("kill_once_at") and first_time("kill"):
            os.kill(os.getpid(), 9)
        if batches in self.plan.get("gates_at", ()):
            gate = Path(self.plan["gates"], f"{self.id}-{batches}")
            gate.touch()
            while gate.exists():  # the test removes it
                time.sleep(0.01)
        super().follow_plan(batches)


class Bowl(Scored):
    def evaluate_batch(self, batch):
        return {"score": (self.x - 0.3) ** 2 + (self.hparams["inner"]["kind"] != [2])}


class Deaf(Noisy):
    def follow_plan(self, batches):
        if batches == 3 and first_time("deaf"):
            HELD.touch()
            time.sleep(3600)


class Wordy(Noisy):
    def evaluate_full_dataset(self, data_loader):
        return {"loss": -1.5, "=name": "=1+1", "spaced": " @cmd", "list": [1, 2], "plain": "a,b\r=c"}

    evaluate_batch = Noisy.__mro__[1].evaluate_batch
