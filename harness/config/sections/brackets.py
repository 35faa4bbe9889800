"""How a searcher's trials are divided into brackets, and where each bracket's rungs lie."""

from dataclasses import dataclass
from fractions import Fraction

from harness.config.sections.searcher import Searcher

HALVING = ("async_halving", "adaptive_asha")
_CONCURRENCY = {"single": 0, "tpe": 4}  # tpe cannot learn from a trial that is still running


@dataclass(frozen=True)
class Bracket:
    samples: int
    concurrency: int  # of trials
    rungs: tuple[int, ...]  # in the searcher's unit. The last ends a trial, and only halving has others


def divisor_of(searcher: Searcher) -> Fraction:
    return Fraction(str(searcher.divisor or 4))  # floats would put 243 below 3 to the fifth


def stops_once(searcher: Searcher) -> bool:
    return searcher.time_metric is not None if searcher.stop_once is None else searcher.stop_once


def brackets_of(searcher: Searcher, samples: int) -> list[Bracket]:
    """Divide the samples among brackets, and return the brackets with the most rungs first."""
    length, divisor = searcher.extent or 1, divisor_of(searcher)
    depths = _depths(searcher, length, samples)
    weights = [divisor ** (depth - 1) / depth for depth in depths]
    shares = [max(int(samples * weight / sum(weights)), 1) for weight in weights]
    shares[0] += samples - sum(shares)
    while shares[0] < 1:  # the minimum of one has taken more than there are
        shares[shares.index(max(shares))] -= 1
        shares[0] += 1
    at_once = searcher.max_concurrent_trials
    at_once = _CONCURRENCY.get(searcher.name, 16) if at_once is None else at_once
    unlimited = searcher.repeats * (max(shares[-1], int(divisor)) if searcher.name == "adaptive_asha" else samples)
    return [
        Bracket(
            samples=share,
            concurrency=max(at_once // len(depths) + (index < at_once % len(depths)), 1) if at_once else unlimited,
            rungs=tuple(dict.fromkeys(max(int(length / divisor**below), 1) for below in reversed(range(depth)))),
        )
        for index, (share, depth) in enumerate(zip(shares, depths, strict=True))
    ]


def _depths(searcher: Searcher, length: int, samples: int) -> list[int]:
    if searcher.name != "adaptive_asha":
        return [searcher.num_rungs or 1]
    if searcher.bracket_rungs:
        return sorted(searcher.bracket_rungs, reverse=True)
    deepest = 1
    while deepest < (searcher.max_rungs or 5) and divisor_of(searcher) ** deepest <= min(length, samples):
        deepest += 1
    shallowest = {"aggressive": deepest, "standard": (deepest - 1) // 2 + 1, "conservative": 1}
    return list(range(deepest, shallowest[searcher.mode or "standard"] - 1, -1))[:samples]


def with_the_brackets_of(earlier: Searcher, searcher: Searcher) -> Searcher:
    """Keep the brackets that a search has begun with, since `adaptive_asha` would choose others for another size."""
    if searcher.name != "adaptive_asha" or searcher.max_trials == earlier.max_trials:
        return searcher
    return searcher.model_copy(update={"bracket_rungs": _depths(earlier, earlier.extent or 1, earlier.max_trials or 1)})
