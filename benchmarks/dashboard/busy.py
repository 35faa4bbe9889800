"""A trial that keeps one core busy, and reports ten times a second."""

import itertools

import harness

for step in itertools.count(1):
    total = sum(range(4_000_000))
    harness.report({"loss": 1 / step + step * 7919 % 100 / 1000, "total": total}, step=step, group="training")
