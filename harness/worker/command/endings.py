"""Tells how a command ended, from its exit code, the notes that it left and the end of its log."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended, MetricsReported, ScriptReported
from harness.protocol.faults import Fault
from harness.protocol.log_lines import untagged
from harness.protocol.supervision.exits import tells_of_a_lost_peer
from harness.protocol.supervision.rank_folder import RankEnding, RankFolder

_BYTES_READ = 1 << 18
_LINES_AFTER_AN_EXCEPTION = 20  # room for its message. If more output follows, the exception was caught
_TORCHS_TAG = re.compile(r"^\[rank\d+\]: ")
_EXCEPTION = re.compile(r"(?:[\w.]+\.)?(\w*(?:Error|Exception|InvalidHP|NotFound)|(?<=\.)[A-Z]\w*)(?:: (.*))?")
# Python has found no such script, or the script's argparse has refused its arguments.
_WRONG_COMMAND = re.compile(r"\S*python[\d.]*: (can't open file .*|No module named .*)|\S+\.py: error: .*")
_ALWAYS_REPEAT = re.compile(r"(Syntax|Indentation|Tab|Import|ModuleNotFound|Name|Trial)Error")


def ending_of_command(folder: RankFolder, code: int) -> RankEnding | None:
    """Return how one of a command's processes ended, or None if it failed and left no note."""
    noted, pause = folder.read_ending(), folder.noted_pause()
    if noted is not None and noted.outcome == "invalid":
        return noted
    if pause is not None:  # whatever the code, since scripts that were told to stop may do so by raising
        return RankEnding(pause)
    return noted if code else RankEnding("completed")


def explained(ending: RankEnding, folder: AttemptFolder) -> Ended:
    """Return the outcome, with the log's last exception as its message if the command exited without giving one."""
    has_exited = ending.is_silent and re.search(r"exited with code [12]\b", ending.message or "")
    return (_last_exception(folder) if has_exited else None) or ending.as_event()


def _last_exception(folder: AttemptFolder) -> Ended | None:
    """Return the outcome for the first uncaught exception that another rank's failure did not cause."""
    for rank, line in _uncaught_exceptions(folder.log):
        match = _EXCEPTION.fullmatch(line)
        if match and match[1] == "InvalidHP":
            return Ended("invalid", match[2])
        if not tells_of_a_lost_peer(line) and "ChildFailedError" not in line:  # torchrun raises it when any rank fails
            repeats = match is None or _ALWAYS_REPEAT.fullmatch(match[1])
            message = line if rank is None else f"Rank {rank}: {line}"
            return Ended("broken" if repeats else "failed", message, _fault_of(line, folder))
    return None


def _fault_of(exception: str, folder: AttemptFolder) -> Fault | None:
    """Return None unless the script has reported its steps. Without them, nobody knows how far it had got."""
    reports = [event for event in folder.read_events(0)[0] if isinstance(event, ScriptReported | MetricsReported)]
    return Fault.of_exception(exception, reports[-1].batches) if reports else None


def _uncaught_exceptions(log: Path) -> Iterator[tuple[int | None, str]]:
    """Yield each rank's last exception, in the order of the log."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _BYTES_READ, 0))
        lines = file.read().decode(errors="replace").splitlines()
    by_rank: dict[int | None, list[tuple[int, str]]] = {}
    for index, (rank, text) in enumerate(map(untagged, lines)):
        by_rank.setdefault(rank, []).append((index, _TORCHS_TAG.sub("", text)))
    found = []
    for rank, own in by_rank.items():
        pairs = list(itertools.pairwise([(0, ""), *own]))[-_LINES_AFTER_AN_EXCEPTION:]
        raised = [line for (_, before), line in pairs if _is_an_exception(line[1], before)]
        found += [(index, rank, text) for index, text in raised[-1:]]
    return ((rank, text) for _, rank, text in sorted(found, key=lambda each: each[0]))


def _is_an_exception(text: str, line_before: str) -> bool:
    ends_a_traceback = line_before.startswith("  ") and _EXCEPTION.fullmatch(text)
    return bool(ends_a_traceback or _WRONG_COMMAND.fullmatch(text))
