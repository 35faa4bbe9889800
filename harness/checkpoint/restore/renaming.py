"""Which saved tensor is which live one, when wrappers have added to the names on either side."""

import collections
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from harness.checkpoint.foreign.kinds import Kind, kind_named
from harness.checkpoint.state.models import shape_of
from harness.checkpoint.state.names import WRAPPER_CHILDREN

_PREFIXES_TRIED = 8
_AVERAGED = re.compile(r"(^|[._])(ema|swa|avg|averaged?|teacher|target)($|[._])", re.IGNORECASE)
_EMA_AFFIX = re.compile(r"(?<![^.])ema_|_ema(?![^.])")
_EARLIER = re.compile(r"(^|[._])(best|old|prev|previous|init|initial|backup)($|[._])", re.IGNORECASE)


@dataclass(frozen=True)
class Renaming:
    names: dict[str, str]  # from saved to live, for those that have a partner
    saved_prefix: str
    live_prefix: str
    score: int  # a point for each name that is paired, and another if its shape agrees

    def covers(self, saved_name: str) -> bool:
        return without_wrapper_prefixes(saved_name).startswith(self.saved_prefix)


def is_averaged(label: str) -> bool:
    """Return whether a name suggests a moving average of a model, and not the one that is trained."""
    return _AVERAGED.search(label) is not None


def is_a_copy(label: str) -> bool:
    """Return whether a name suggests a moving average of a model, or a copy from earlier in the training."""
    return is_averaged(label) or _EARLIER.search(label) is not None


def averages_among(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, str]:
    """Return the names in a model's state dict that make up an average of it, each with a name `AVERAGE.REST`."""
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in [name for name in saved if name not in live]:
        steps = name.split(".")
        at = next((index + 1 for index, step in enumerate(steps) if kind_named(step) is Kind.AVERAGE), None)
        if at is not None:
            groups["_".join(steps[:at])][name] = ".".join(steps[at:])
    # With `ema_body.weight` and `ema_head.weight`, the mark is part of each name and no step of its own.
    plain = {name: _EMA_AFFIX.sub("", name, count=1) for group in groups.values() for name in group}
    known = {without_module(without_wrapper_prefixes(name)) for name in (*saved, *live)} - plain.keys()
    if len(groups) > 1 and all(without_module(plain[name]) in known for name in plain if shape_of(saved[name])):
        groups = {"ema": plain}
    # A layer may keep an average of its own, which is no copy of the model.
    shapes = [shape for shape in map(shape_of, live.values()) if shape]
    return {
        name: f"{label}.{rest}"
        for label, group in groups.items()
        if sum(shape_of(saved[name]) in shapes for name in group) >= max(2, len(shapes) // 4)
        for name, rest in group.items()
    }


def without_wrapper_prefixes(name: str) -> str:
    """Return the name without the steps that only wrappers use. `module` stays, since it may be a real child."""
    return ".".join(step for step in name.split(".") if step not in WRAPPER_CHILDREN)


def without_module(name: str) -> str:
    return ".".join(step for step in name.split(".") if step != "module")


def renamings(saved: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[Renaming]:
    """Yield each plausible way to pair the names, simplest first."""
    shared = os.path.commonprefix([name.split(".")[:-1] for name in live])  # noqa: RUF071 (lists of steps, not paths)
    for depth in range(len(shared) + 1):
        live_prefix = "".join(f"{step}." for step in shared[:depth])
        inner = {name.removeprefix(live_prefix): name for name in live}
        alike = collections.defaultdict(list)
        for name in inner:
            alike[without_module(name)].append(name)
        shapes = {without_module(name): shape_of(live[full]) for name, full in inner.items()}
        for saved_prefix in _saved_prefixes(saved, shapes):
            # Dropping both prefixes down to `weight` would pair any two layers.
            if saved_prefix and live_prefix and not any("." in name for name in inner):
                continue
            names = _pair(saved, saved_prefix, inner, alike)
            fits = sum(shape_of(saved[old]) == shape_of(live[new]) for old, new in names.items())
            yield Renaming(names, saved_prefix, live_prefix, len(names) + fits)


def _saved_prefixes(saved: Mapping[str, Any], shapes: Mapping[str, list[int] | None]) -> list[str]:
    hits: collections.Counter[str] = collections.Counter()
    for name, value in saved.items():
        steps = without_wrapper_prefixes(name).split(".")
        for depth in range(1, len(steps)):
            if (rest := without_module(".".join(steps[depth:]))) in shapes:
                hits[".".join(steps[:depth]) + "."] += 1 + (shapes[rest] == shape_of(value))
    return ["", *(prefix for prefix, _ in hits.most_common(_PREFIXES_TRIED))]


def _pair(
    saved: Mapping[str, Any], prefix: str, inner: Mapping[str, str], alike: Mapping[str, list[str]]
) -> dict[str, str]:
    rests = {
        name: without_wrapper_prefixes(name).removeprefix(prefix)
        for name in saved
        if without_wrapper_prefixes(name).startswith(prefix)
    }
    taken = {inner[rest]: name for name, rest in rests.items() if rest in inner}
    for name, rest in rests.items():
        candidates = alike.get(without_module(rest), [])
        if rest not in inner and len(candidates) == 1:
            taken.setdefault(inner[candidates[0]], name)
    return {old: new for new, old in taken.items()}
