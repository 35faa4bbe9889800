"""One module for each layout of checkpoint, with `detect(source)` and `read(source)`."""

from typing import Protocol

from harness.checkpoint.formats import (
    determined,
    distributed,
    ignite,
    lightning,
    native,
    state_file,
    trainer_folder,
)
from harness.checkpoint.formats.source import Source
from harness.checkpoint.saved import SavedState


class Layout(Protocol):
    def detect(self, source: Source) -> bool: ...
    def read(self, source: Source) -> SavedState: ...


# The first that detects a source reads it.
LAYOUTS: tuple[Layout, ...] = (
    native,
    trainer_folder,
    distributed,
    determined,
    lightning,
    ignite,
    state_file,
)
