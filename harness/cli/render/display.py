"""What `harness run` shows while it trains: a live bar or standings on a terminal, and plain lines elsewhere."""

import atexit
import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

import click
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from harness.protocol.log_lines import training_metrics_in
from harness.text import printable_in_colour

_SECONDS_FOR_A_READER = 0.25


@contextlib.contextmanager
def _surviving_a_closed_output() -> Iterator[None]:
    """Go on without output, since Ctrl-C also ends a `| tee`, and the pause must still be seen through."""
    try:
        yield
    except (OSError, SystemExit):  # rich exits on a broken pipe
        _discard(sys.stdout.fileno())


def _discard(descriptor: int) -> None:
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), descriptor)


def drop_output_once_it_blocks() -> None:
    """From now on, let no reader hold this process up. The timer interrupts a write, which is then made again."""
    was_full: set[int] = set()

    def look(*_: object) -> None:
        full = {1, 2}.difference(select.select([], [1, 2], [], 0)[1])
        for descriptor in full & was_full:
            _discard(descriptor)
        was_full.clear()
        was_full.update(full)

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_FOR_A_READER, _SECONDS_FOR_A_READER)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # Python removes the handler as it exits.


class PlainDisplay:
    def line(self, text: str) -> None:
        with _surviving_a_closed_output():
            click.echo(printable_in_colour(text))

    def progress(self, status: str, batches: int, total: int | None) -> None:
        """Show the position. Plain output leaves that to the lines of metrics."""

    def aside(self, text: str) -> None:
        """Print a line that live standings would make unnecessary."""
        self.line(text)

    def standings(self, lines: list[str]) -> None:
        pass

    def close(self) -> None:
        pass


class LiveStandings(PlainDisplay):
    def __init__(self) -> None:
        self._live = Live(console=_console(), auto_refresh=False, transient=True, redirect_stdout=False)
        self._live.start()

    def line(self, text: str) -> None:
        with _surviving_a_closed_output():
            self._live.console.print(Text.from_ansi(printable_in_colour(text)), soft_wrap=True)

    def aside(self, text: str) -> None:
        pass

    def standings(self, lines: list[str]) -> None:
        with _surviving_a_closed_output():
            self._live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    def close(self) -> None:
        with _surviving_a_closed_output():
            self._live.stop()


class LiveDisplay(PlainDisplay):
    def __init__(self) -> None:
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[metrics]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=_console(),
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("starting", total=None, metrics="")
        self._has_begun = False
        self._bar.start()

    def line(self, text: str) -> None:
        with _surviving_a_closed_output():
            if (metrics := training_metrics_in(text)) is not None:
                self._bar.update(self._task, metrics=metrics)
            else:
                self._bar.console.print(
                    printable_in_colour(text), markup=False, highlight=False, emoji=False, soft_wrap=True
                )

    def progress(self, status: str, batches: int, total: int | None) -> None:
        with _surviving_a_closed_output():
            if total and not self._has_begun:  # batches from before a resume must not count as speed
                self._bar.reset(self._task, total=total, completed=batches)
                self._has_begun = True
            self._bar.update(self._task, description=status, completed=batches, total=total, refresh=True)

    def close(self) -> None:
        with _surviving_a_closed_output():
            self._bar.stop()


def _console() -> Console:
    return Console(width=Console().width - 3)  # room for an echoed ^C, which would wrap the line


def open_display(is_a_search: bool) -> PlainDisplay:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return PlainDisplay()
    return LiveStandings() if is_a_search else LiveDisplay()
