"""Writes a script's metrics for TensorBoard, without torch."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Plots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def add(self, group: str, steps: int, values: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        self._write(steps, summary={"value": [{"tag": f"{group}/{n}", "simple_value": v} for n, v in numbers.items()]})

    def supersede(self, from_step: int) -> None:
        """Have TensorBoard drop what earlier attempts wrote from this step on."""
        self._write(from_step, session_log={"status": "START"})

    def _write(self, steps: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # slow to import
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = self._writer or EventFileWriter(str(self._folder))
        self._writer.add_event(Event(wall_time=time.time(), step=steps, **content))

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
