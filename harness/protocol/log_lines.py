"""Our own lines in a trial's log. `harness run` shows the log, so they are its output too."""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.protocol.events import POSITION_KEYS
from harness.text import one_line, printable

LOG_PREFIX = "harness: "  # sets our notices apart from what the trial prints

_TRAINING_LINE = re.compile(r"batch +\d+/\d+  training    (.*)")
_RANK_TAG = re.compile(r"\[rank (\d{1,6})\] ")
_WIDEST_VALUE = 60


def notice_lines(message: str) -> str:
    """Return the message as a notice. Later lines are indented, so that none can pass for another notice."""
    return LOG_PREFIX + printable(message).replace("\n", "\n  ")


def on_a_new_line(text: str, log: Path = Path("/proc/self/fd/2")) -> str:
    """Return the text, after a line break if the log ends in the middle of a line, as it does after a progress bar."""
    with contextlib.suppress(OSError):
        if log.is_file():
            with log.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                return text if file.read(1) == b"\n" else f"\n{text}"
    return text


def print_line(text: str) -> None:
    print(on_a_new_line(text), file=sys.stderr)


class _NoticeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return on_a_new_line(notice_lines(super().format(record)))


def log_to_stderr(rank: int = 0) -> None:
    """Send our notices to stderr. Every rank but the first says only its warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_NoticeFormatter())
    for logger in map(logging.getLogger, ("harness", "trial_api")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.WARNING if rank else logging.INFO)


def tagged(rank: int, line: str) -> str:
    return f"[rank {rank}] {line}"


def untagged(line: str) -> tuple[int | None, str]:
    """Return the rank that wrote a line, if the trial has several, and what it wrote."""
    match = _RANK_TAG.match(line)
    return (int(match[1]), line[match.end() :]) if match else (None, line)


def format_value(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def metrics_text(metrics: Mapping[str, Any]) -> str:
    pairs = {name: value for name, value in metrics.items() if name not in POSITION_KEYS}
    return "  ".join(f"{format_value(name)}={format_value(value)[:_WIDEST_VALUE]}" for name, value in pairs.items())


def metrics_line(group: str, batches: int, total: int | None, metrics: Mapping[str, Any]) -> str:
    position = f"step {batches}" if total is None else f"batch {batches:>{len(str(total))}}/{total}"
    return f"{position}  {format_value(group):<10}  {metrics_text(metrics)}"


def training_metrics_in(line: str) -> str | None:
    match = _TRAINING_LINE.fullmatch(untagged(line)[1])
    return match[1] if match else None
