"""Reads a trial's log from its end, a page at a time, so that a long log is as quick to open as a short one."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from typing_extensions import TypedDict

from harness.protocol.log_lines import untagged
from harness.service.queries.logs.splitting import last_state_of, split_backwards
from harness.store.store import Store
from harness.system.files import has_appeared
from harness.text import printable, without_colour

_MOST_BYTES_SEARCHED = 8 << 20  # for one page, which then ends early
_MOST_BYTES_IN_A_PAGE = 1 << 20


class Cursor(NamedTuple):
    """A place between two lines."""

    attempt: int
    offset: int

    def __str__(self) -> str:
        return f"{self.attempt}-{self.offset}"


class Line(TypedDict):
    attempt: int
    rank: int | None
    text: str


class LogPage(TypedDict):
    lines: list[Line]  # oldest first
    older: str | None  # Pass it as `before` for the lines that this page has not reached. None if there are none.
    newer: str | None  # Pass it as `after` for the lines that have been written since.
    unfinished: Line | None  # a line that is still being written, such as a progress bar


class LogQuery(NamedTuple):
    most: int
    before: Cursor | None = None
    after: Cursor | None = None
    rank: int | None = None
    search: str = ""


def log_page(store: Store, trial_id: int, query: LogQuery) -> LogPage:
    """Return the newest lines between the cursors that are of that rank and have that text, whatever its case."""
    secrets, wanted = store.experiment_of(trial_id).secrets, query.search.casefold()

    def line_of(attempt: int, raw: bytes) -> Line | None:
        rank, text = untagged(without_colour(last_state_of(raw)))
        if query.rank not in (None, rank or 0) or wanted not in text.casefold():
            return None
        text = printable(secrets.hide_in_output(text))
        return Line(attempt=attempt, rank=rank, text=text) if wanted in text.casefold() else None

    page = LogPage(lines=[], older=None, newer=None, unfinished=None)
    searched = kept = 0
    for start, raw, is_unfinished in _lines_backwards(store, trial_id, query.before):
        end = Cursor(start.attempt, start.offset + len(raw))
        if is_unfinished:
            page["unfinished"] = line_of(start.attempt, raw)
            continue
        page["newer"] = page["newer"] or str(end)
        if query.after and start < query.after:
            break
        if len(page["lines"]) == query.most or searched > _MOST_BYTES_SEARCHED or kept > _MOST_BYTES_IN_A_PAGE:
            page["older"] = str(end)
            break
        searched += len(raw)
        if line := line_of(start.attempt, raw):
            page["lines"].append(line)
            kept += len(line["text"])
    page["lines"].reverse()
    return page


def _lines_backwards(store: Store, trial_id: int, before: Cursor | None) -> Iterator[tuple[Cursor, bytes, bool]]:
    """Yield where each line starts, its bytes, and whether its attempt has yet to finish it."""
    for attempt in reversed(store.attempts(trial_id)):
        path = store.folder_of(attempt).log
        if (before and attempt.number > before.attempt) or not has_appeared(path):
            continue
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            end = min(before.offset, size) if before and before.attempt == attempt.number else size
            is_growing, is_hidden = attempt.is_running and before is None, False
            for offset, raw in split_backwards(file, end):
                is_whole = raw.endswith(b"\n")
                if is_whole or not is_hidden:
                    is_unfinished = is_growing and not is_whole and offset + len(raw) == size
                    yield Cursor(attempt.number, offset), raw, is_unfinished
                    # The earlier pieces of a long line have been drawn over, or wait until the line is finished.
                    is_hidden = is_unfinished or b"\r" in raw.rstrip(b"\r\n")
