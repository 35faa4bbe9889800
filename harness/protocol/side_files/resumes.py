"""What a resume has found when it checked itself, and the record of each batch against which it does so."""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.system.files import uncached

NO_DATA, NO_LOSS = 0, -1.7e308  # for what was not recorded
_RECORD = struct.Struct("<Qd")
_SUPERSEDES = "batches-supersede"


@dataclass(frozen=True)
class Resume:
    batches: int  # the position at which the attempt began
    reproduced: int = 0  # how many of an earlier attempt's batches it did again, with the same data and loss
    next_data_matches: bool | None = None  # whether its first batch was the expected one, if that is known
    differs_at: int | None = None  # the first batch that was another
    cause: str | None = None  # why it is not exact

    def __str__(self) -> str:
        text = f"resumed at {self.batches}"
        if self.reproduced:
            text += f", {self.reproduced} batch{'es' * (self.reproduced > 1)} reproduced"
        elif self.next_data_matches and not self.cause:
            text += ", on the expected data"
        return f"{text}, but {self.cause}" if self.cause else text


class BatchRecord(NamedTuple):
    data: int  # a fingerprint
    loss: float


class BatchLog:
    """One rank's file in one attempt's folder, with a record for each batch in turn.

    Its name has a digest of the conditions that decide the batches. Only attempts with the same ones are compared.
    """

    def __init__(self, attempt: Path, rank: int, conditions: str, first_batch: int) -> None:
        self._attempt = attempt
        self._prefix = f"batches-{rank}-"
        self._conditions = conditions
        self._first_batch = first_batch
        try:
            path = attempt / f"{self._prefix}{conditions}-{first_batch}"
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError:
            self._descriptor = -1

    def append(self, records: Iterable[tuple[int, float]]) -> None:
        """Write the records. A disk that fails ends the log, and not the trial."""
        raw = b"".join(itertools.starmap(_RECORD.pack, records))
        try:
            if os.write(self._descriptor, raw) < len(raw):
                self.close()
        except OSError:
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def supersede_earlier(self) -> None:
        """Note that this attempt has departed from the earlier ones, so that later ones are compared with it alone."""
        (self._attempt / _SUPERSEDES).touch()

    def of_earlier_attempts(self) -> list[BatchRecord]:
        """Return what was first recorded of each batch from this attempt's first on."""
        raw = b""
        for path in self._earlier_files():
            skipped = self._first_batch - int(path.name.rpartition("-")[2])
            if skipped >= 0:
                with path.open("rb") as file:
                    file.seek(skipped * _RECORD.size)
                    older = file.read()
                whole = len(older) - len(older) % _RECORD.size
                raw = older[:whole] + raw[whole:]
        records = map(BatchRecord._make, _RECORD.iter_unpack(raw))
        return list(itertools.takewhile(any, records))  # A power cut may leave zeros where the last ones were.

    def _earlier_files(self) -> Iterator[Path]:
        """Yield the files of the attempts that this one carries on, newest first."""
        stem, _, number = self._attempt.name.rpartition("-")
        for earlier in range(int(number) - 1 if stem == "attempt" else 0, 0, -1):
            folder = uncached(self._attempt.with_name(f"{stem}-{earlier}"))
            for path in folder.glob(f"{self._prefix}*"):
                if not path.name.startswith(self._prefix + self._conditions):
                    return
                yield path
            if (folder / _SUPERSEDES).exists():
                return
