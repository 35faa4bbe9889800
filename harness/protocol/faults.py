"""What the rules for restarts know of a failure, and what they remember of a trial between its attempts."""

import re
from dataclasses import dataclass
from typing import Literal, Self

import xxhash

from harness.system.disks import OUT_OF_REACH, OUT_OF_SPACE

# An exception from a script or from a loader's worker arrives only as text.
_FROM_OUTSIDE = re.compile(
    r"(Connection|Timeout|URL|HTTP)\w*Error|Timeout:|gaierror|StorageOutage|StoreUnreachable"
    rf"|\[Errno ({'|'.join(map(str, (*OUT_OF_REACH, *OUT_OF_SPACE)))})\]"
)


@dataclass(frozen=True)
class Fault:
    """The kind of a failure, and the number of batches that had been trained when it happened.

    `exception`: the trial raised one that an exact replay would raise again.
    `outage`: the home or the storage could not be written.
    `damage`: the checkpoint turned out damaged while it was being restored.
    `nonfinite`: some batch before this position left weights that are not finite.
    `diverged`: a replay has shown that the batch at this position does so.
    `skippable`: the same, but the config allows the trial to go on without the batches in `skips`.
    """

    kind: Literal["exception", "outage", "damage", "nonfinite", "diverged", "skippable"]
    batch: int | None = None  # None before training has begun
    digest: str | None = None  # of an exception's text
    skips: tuple[int, ...] = ()

    @classmethod
    def of_exception(cls, text: str, batch: int | None, causes: str = "") -> Self | None:
        """Return None if a network or a disk has caused the exception, so that even an exact replay may not meet it."""
        if _FROM_OUTSIDE.search(f"{text}\n{causes}"):
            return None
        without_addresses = re.sub(r"\b0x[\da-f]{6,}\b", "", text)
        return cls("exception", batch, xxhash.xxh3_64_hexdigest(without_addresses.encode(errors="replace")))


@dataclass(frozen=True)
class RestartState:
    """`harness.policy.restarts` updates this at the end of each attempt."""

    saved_batches: int = 0  # the position of the furthest checkpoint so far
    # These two count the attempts that have ended that way since that checkpoint.
    failures: int = 0
    outages: int = 0
    has_met_damage: bool = False  # If so, a checkpoint is verified before it is chosen, and not as it is restored.
    last_exception: Fault | None = None
    suspect_until: int = 0  # Up to this position, the weights are checked after every batch.
    skipped_batches: tuple[int, ...] = ()

    def forgiven(self) -> "RestartState":
        """Return the state of a trial that the user has told to go on."""
        return RestartState(self.saved_batches, skipped_batches=self.skipped_batches)
