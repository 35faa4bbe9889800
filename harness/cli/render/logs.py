"""Prints trials' logs."""

import dataclasses
import itertools

import click

from harness.cli.render.output import print_json
from harness.errors import InputError
from harness.service.connection import Connection
from harness.service.queries import experiments, trials
from harness.service.queries.logs.reader import LogLine, LogReader


@dataclasses.dataclass
class LogFilter:
    rank: int | None = None
    head: int | None = None  # how many more lines to take
    tail: int | None = None  # applies only to the lines that are there at first
    after_attempt: int = 0

    def new_lines(self, reader: LogReader) -> "itertools.islice[LogLine]":
        tail, self.tail = self.tail, None
        lines = (
            filter(self._is_wanted, reader.new_lines()) if tail is None else reader.last_lines(tail, self._is_wanted)
        )
        return itertools.islice(lines, self.head)

    def _is_wanted(self, line: LogLine) -> bool:
        return self.rank in (None, line.rank or 0) and line.attempt > self.after_attempt


def print_logs(
    connection: Connection, experiment_id: int, trial_id: int | None, wanted: LogFilter, follow: bool, as_json: bool
) -> None:
    """Print the log of one trial, or of all that the experiment has."""
    reader = connection.query(LogReader, experiment_id, trial_id)
    is_a_search = connection.query(experiments.config, experiment_id).searcher.is_a_search
    if as_json and follow:
        raise InputError("--json prints one whole document, so it cannot follow. Drop --follow or --json.")
    if as_json:
        print_json([dataclasses.asdict(line) for line in wanted.new_lines(reader)])
        return
    looks = connection.while_busy(experiment_id) if follow else [None]
    for _ in looks:
        has_ended = trial_id is not None and connection.query(trials.status, trial_id).has_ended
        for line in wanted.new_lines(reader):
            click.echo(f"[trial {line.trial_id}] {line.text}" if is_a_search and trial_id is None else line.text)
            if wanted.head is not None:
                wanted.head -= 1
        if wanted.head == 0 or (has_ended and is_a_search):
            return
