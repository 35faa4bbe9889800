"""How fast an attempt trains, and what it uses. These samples depend on the machine, so they are no events."""

import contextlib
import json
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.protocol.attempt_folder import AttemptFolder
from harness.system.files import has_appeared

_SHORTEST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.5, 60
_RECENT_SAMPLES = 10


def gap_after(seconds_so_far: float) -> float:
    """Return the time until the next sample. It grows, so that a month of training has a file of a few megabytes."""
    return min(max(seconds_so_far / 20, _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS)


def append(file: Path, **values: Any) -> None:
    with contextlib.suppress(OSError), file.open("a") as lines:
        print(json.dumps({"time": time.time(), **values}), file=lines)


def read_lines(file: Path) -> list[Any]:
    if not has_appeared(file):
        return []
    lines = []
    with contextlib.suppress(OSError):
        for line in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # It was torn by a kill, or is being written.
                lines.append(json.loads(line))
    return lines


class Pace:
    """Notes a loop's position, and now and then the time that it has taken to get there."""

    def __init__(self, folder: AttemptFolder, times_its_data: bool = True) -> None:
        self._folder = folder
        self._times_its_data = times_its_data
        self._began = self._due = -math.inf
        self._unwritten: tuple[int, float] | None = None  # a position, and when it was noted
        self.data_seconds = 0.0  # The loop adds the time for which it waits for each batch.

    def note(self, batches: int, is_last: bool = False) -> None:
        self._folder.write_progress(batches)
        if (now := time.monotonic()) >= self._due or is_last:
            self._began = now if math.isinf(self._began) else self._began
            self._due = now + gap_after(now - self._began)
            self._write(batches, now)
        else:
            self._unwritten = batches, now

    def finish(self) -> None:
        """Write the last position, for a script that cannot tell which of its reports is the last."""
        if self._unwritten is not None:
            self._write(*self._unwritten)

    def _write(self, batches: int, noted_at: float) -> None:
        self._unwritten, waited = None, self.data_seconds if self._times_its_data else None
        append(
            self._folder.pace, time=time.time() - (time.monotonic() - noted_at), batches=batches, data_seconds=waited
        )


@dataclass(frozen=True)
class Usage:
    """The sum of an attempt's samples. Whatever was not sampled is None."""

    hosts: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    seconds: float = 0  # from its first batch on, with validations and saves
    batches: int = 0
    data_seconds: float | None = None
    recent_batches_per_second: float | None = None
    cpu_cores: float | None = None  # how many it kept busy on average
    peak_memory: int | None = None
    gpu_percent: float | None = None
    peak_gpu_memory: int | None = None  # on the fullest GPU


def usage_of(folder: AttemptFolder) -> Usage:
    # Each file has the samples of one tree of processes, after lines that say where that runs.
    trees = [lines for lines in map(read_lines, folder.resource_samples()) if lines]
    places = [{key: line[key] for line in lines for key in line.keys() & {"host", "devices"}} for lines in trees]
    sampled = [own for lines in trees if (own := [line for line in lines if "cpu_seconds" in line])]
    gpus = [line for lines in sampled for line in lines if line["gpu_percent"] is not None]
    return Usage(
        hosts=list(dict.fromkeys(place["host"] for place in places if "host" in place)),
        devices=[device for place in places for device in place.get("devices", ())],
        cpu_cores=sum(lines[-1]["cpu_seconds"] / lines[-1]["age"] for lines in sampled) if sampled else None,
        peak_memory=sum(max(line["memory"] for line in lines) for lines in sampled) if sampled else None,
        gpu_percent=weighted_mean((line["gpu_percent"], line["gap"]) for line in gpus),
        peak_gpu_memory=max((line["gpu_memory"] for line in gpus), default=None),
        **_pace_of(read_lines(folder.pace)),
    )


def _pace_of(lines: list[dict[str, Any]]) -> dict[str, Any]:
    if len(lines) < 2:
        return {}
    first, recent, last = lines[0], lines[-_RECENT_SAMPLES:][0], lines[-1]
    batches, seconds = last["batches"] - recent["batches"], last["time"] - recent["time"]
    return {
        "seconds": max(last["time"] - first["time"], 0),
        "batches": last["batches"] - first["batches"],
        "data_seconds": None if last["data_seconds"] is None else last["data_seconds"] - (first["data_seconds"] or 0),
        "recent_batches_per_second": batches / seconds if batches > 0 and seconds > 0 else None,
    }


def weighted_mean(values_and_weights: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in values_and_weights if value is not None and weight > 0]
    return sum(value * weight for value, weight in known) / sum(weight for _, weight in known) if known else None
