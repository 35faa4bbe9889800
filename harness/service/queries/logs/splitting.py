"""Splits a log file into lines, from its start or from its end. A line that is too long comes in pieces."""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO

_LONGEST_LINE = 1 << 16  # a progress bar may redraw for days without ending its line
_SHORTEST_STRETCH = 1 << 13
# A longer line is cut between words, since half a secret would not be recognized.
_BETWEEN_WORDS = re.compile(rb'[\s",]')
_WHOLE_WORDS = re.compile(rb".*" + _BETWEEN_WORDS.pattern, re.DOTALL)


def last_state_of(raw: bytes) -> str:
    """Return a line as a terminal would be left showing it, if it has been redrawn."""
    return raw.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]


def split_forwards(file: BinaryIO, start: int, end: int, is_growing: bool) -> Iterator[tuple[int, bytes]]:
    """Yield the lines between two offsets, each with its own offset. A growing log's unfinished line is left out."""
    file.seek(start)
    while start < end and (raw := file.readline(min(_LONGEST_LINE, end - start))):
        if is_growing and not raw.endswith(b"\n") and len(raw) < _LONGEST_LINE:
            return
        if len(raw) == _LONGEST_LINE and (words := _WHOLE_WORDS.match(raw)):
            file.seek(words.end() - len(raw), os.SEEK_CUR)
            raw = words[0]
        yield start, raw
        start += len(raw)


def split_backwards(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield the lines before that offset, last first, each with its own offset."""
    while end > 0:
        file.seek(start := max(end - _LONGEST_LINE, 0))
        block = file.read(end - start)
        stop = len(block)
        while cut := block.rfind(b"\n", 0, stop - 1) + 1:
            yield start + cut, block[cut:stop]
            stop = cut
        if start == 0 or stop == len(block):
            between_words = _BETWEEN_WORDS.search(block, 1, stop - 1) if start else None
            cut = between_words.start() if between_words else 0
            yield start + cut, block[cut:stop]
            stop = cut
        end = start + stop


def stretches_backwards(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each short stretch of whole lines before that offset, last first.

    Where a long line is cut depends on the side that it is read from. A stretch begins where a line does, so
    `split_forwards` cuts it just as it cuts the whole file.
    """
    for offset, raw in split_backwards(file, end):
        if raw.endswith(b"\n") and end - (start := offset + len(raw)) >= _SHORTEST_STRETCH:
            yield start, end
            end = start
    yield 0, end
