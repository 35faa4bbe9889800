"""What an executor knows of an attempt's end."""

from dataclasses import dataclass

from harness.protocol.events import Ended


@dataclass(frozen=True)
class Exit:
    ending: Ended  # for an attempt that left no outcome of its own
    has_successor: bool = False  # its job has begun the next attempt by itself
    why_paused: str | None = None  # if the experiment is not to go on
