"""Slots, which are names such as `cpu/3` and `gpu/0/<device>`. The number tells apart slots on one device."""

from collections.abc import Container, Iterable, Mapping

from harness.records import Launch

MOST_RANKS_PER_CORE = 4  # enough to try a cluster's config on a laptop, and too few for a typo to exhaust it


def gpus_of(slots: Iterable[str]) -> list[str]:
    return [slot.split("/", 2)[2] for slot in slots if slot.startswith("gpu/")]


def free_slots(slots: Iterable[str], count: int, taken: Container[str]) -> list[str] | None:
    """Return `count` of the slots, each on a device of its own, or None if too few are free."""
    by_device: dict[str, str] = {}
    for slot in slots:
        if slot not in taken:
            by_device.setdefault(next(iter(gpus_of([slot])), slot), slot)
    return list(by_device.values())[:count] if len(by_device) >= count else None


def threads_per_slot(launch: Launch, variables: Mapping[str, str]) -> int:
    """Return a slot's share of the cores, unless OMP_NUM_THREADS says otherwise."""
    asked = {**launch.environment, **variables}.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return max(launch.cores // (len(launch.slots) or 1), 1)
