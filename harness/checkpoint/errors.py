from collections.abc import Iterable
from pathlib import Path

from harness.errors import HarnessError


class CheckpointError(HarnessError):
    """A checkpoint cannot be made or used, and trying again would not help."""

    @staticmethod
    def for_all_damaged(faults: Iterable[str]) -> "CheckpointError":
        listed = "".join(f"  {fault}\n" for fault in faults)
        return CheckpointError(
            f"Every checkpoint of this trial is damaged:\n{listed}"
            "Put one back from a copy and run `harness experiment continue`, or start again with `harness run --fresh`."
        )


class CheckpointNotFound(CheckpointError):
    """No checkpoint has that name."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are missing or are not as they were written."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"{path} {fault}")


class DamagedResumePoint(HarnessError):
    """A trial's own checkpoint has turned out damaged while it was being restored."""


class UntrustedPickle(CheckpointError):
    """Only pickle could load this state, and nobody has vouched for the checkpoint."""

    def __init__(self, where: str, name: str) -> None:
        super().__init__(
            f"{where} holds a pickled {name}, and loading that can run any code. "
            "If you trust its source, pass --trust-pickle (trust_pickle=True in Python)."
        )


class UntrustedAttribute(CheckpointError):
    """A checkpoint that nobody has vouched for would put text or code where the trial may act on it."""

    def __init__(self, value: str) -> None:
        super().__init__(
            f"The checkpoint would set one of the trial's attributes to {value}, which could steer what the trial "
            "runs or writes. If you trust its source, pass --trust-pickle (trust_pickle=True in Python)."
        )


class StorageError(HarnessError):
    """The storage cannot be written."""


class StorageOutage(StorageError):
    """The storage is full, read-only or absent, and may be back later."""
