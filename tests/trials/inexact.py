"""Trials that `harness check` should find fault with."""

import copy
import time

import numpy as np
from noisy import Noisy


class Counting(Noisy):
    def after_optimizer(self):
        self.steps, self.began = 0, time.time()

    def loss(self, batch, batch_idx):
        self.steps += batch_idx is not None
        return super().loss(batch, batch_idx) / (1 + self.steps)


class UnwrappedAverage(Noisy):
    def after_optimizer(self):
        self.ema = copy.deepcopy(self.model)

    def step(self, batch, batch_idx):
        self.ema[0].weight.data.lerp_(self.model[0].weight.data, 0.1)
        return super().step(batch, batch_idx)


class Unseeded(Noisy):
    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) * np.random.default_rng().random()
