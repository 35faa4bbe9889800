"""Starts the process that does one job on an object store.

It runs with the experiment's Python and variables, which have the store's library and credentials. Being a process, it
can never block the scheduler, and keeps that library's threads and log lines out of a trial.
"""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from harness.checkpoint.stores.contract import (
    FINISHED,
    LONGEST_STALL_SECONDS,
    NOT_FOUND,
    SHORTEST_STALL_SECONDS,
    STALL_VARIABLE,
    STALLED,
    partial_of,
)
from harness.config.secrets import Secrets
from harness.errors import HarnessError

Action = Literal["check", "upload", "download", "download_newest", "delete", "measure"]
_LONGEST_PAUSE_SECONDS = 15
_LONGEST_CAUSE = 500


class StoreUnreachable(HarnessError):
    """The store does not answer, and may be back later."""


class NotInStore(HarnessError):
    """The store answers, and has nothing there."""


def is_url(location: str) -> bool:
    return "://" in location


def parent_location(location: str) -> str:
    """Return the folder that holds a path or a URL. That of a trial's storage is its experiment's."""
    return location.rpartition("/")[0]


class Remote(BaseModel):
    """This names a folder on an object store."""

    model_config = ConfigDict(frozen=True)

    url: str
    access: dict[str, Any]  # fsspec's options

    def __truediv__(self, name: str) -> "Remote":
        return Remote(url=f"{self.url}/{name}", access=self.access)

    def __repr__(self) -> str:
        return self.url

    __str__ = __repr__


@dataclass(frozen=True)
class Runner:
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    patience: float = math.inf  # `retry_seconds`, which also says how soon a silent store is taken to have stalled

    @property
    def stall_seconds(self) -> float:
        return min(max(SHORTEST_STALL_SECONDS, self.patience), LONGEST_STALL_SECONDS)

    def start(
        self, action: Action, remote: Remote, *arguments: str, finished: Iterable[str] = ()
    ) -> "subprocess.Popen[str]":
        """Start one try, which ends by itself if it stalls. `finished` has the earlier tries' reports of files."""
        process = subprocess.Popen(
            [self.python, "-P", "-m", "harness.checkpoint.stores.transfer", action, remote.url, *arguments],
            env={**self.environment, STALL_VARIABLE: str(self.stall_seconds)},
            stdin=subprocess.PIPE,  # a command line is for all to see
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin as lines:
            print(json.dumps(remote.access), *finished, sep="\n", file=lines)
        process.stdin = None
        return process

    def run(
        self,
        action: Action,
        remote: Remote,
        *arguments: str,
        retry_seconds: float = 0,
        on_progress: Callable[[], None] = lambda: None,
        on_first_failure: Callable[[str], None] = lambda _: None,
    ) -> str:
        """Return what the job printed. A retry skips the files that are through.

        A new try begins only within `retry_seconds` of an outage's first failure. A try that gets a file through ends
        the outage, so a long transfer rides out several. That try, and a download's first stall, always get another.
        """
        finished: list[str] = []
        deadline, pause, is_a_download = None, 0.5, action in ("download", "download_newest")
        try:
            while True:
                code, printed, reports = self._try(action, remote, arguments, finished, on_progress)
                if code == 0:
                    return printed
                if code == NOT_FOUND:
                    raise NotInStore(f"{remote.url} does not exist")
                cause = self._as_shown(printed, remote) or f"the transfer ended with code {code}"
                if deadline is None:
                    on_first_failure(cause)
                has_advanced = bool(_names_in(reports) - _names_in(finished))
                is_first_stall = deadline is None and is_a_download and STALLED in printed
                if deadline is None or has_advanced:
                    deadline, pause = time.monotonic() + retry_seconds, 0.5
                finished += reports
                if time.monotonic() + pause > deadline and not (has_advanced or is_first_stall):
                    raise StoreUnreachable(f"Cannot reach {remote.url}: {cause}")
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            if is_a_download:
                shutil.rmtree(partial_of(Path(arguments[0])), ignore_errors=True)

    def _try(
        self,
        action: Action,
        remote: Remote,
        arguments: tuple[str, ...],
        finished: list[str],
        on_progress: Callable[[], None],
    ) -> tuple[int, str, list[str]]:
        """Return the exit code, the job's result or the cause of its failure, and its reports of finished files."""
        process = self.start(action, remote, *arguments, finished=finished)
        try:
            while True:
                on_progress()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    lines = process.communicate(timeout=0.5)[0].splitlines()
                    break
        finally:
            process.kill()
            process.wait()
        reports = [line.removeprefix(FINISHED) for line in lines if line.startswith(FINISHED)]
        return process.returncode, " ".join(line for line in lines if not line.startswith(FINISHED)).strip(), reports

    def _as_shown(self, cause: str, remote: Remote) -> str:
        """Hide the credentials before shortening the cause, or a part of one could be left."""
        credentials = [remote.access.get(key, "") for key in ("key", "secret", "connection_string", "credential")]
        inside_connection_strings = re.findall(
            r"(?i)(?:AccountKey|SharedAccessSignature)=([^;\s]+)", " ".join([*credentials, *self.environment.values()])
        )
        secrets = Secrets(self.environment.items(), filter(None, [*credentials, *inside_connection_strings]))
        return secrets.hide(cause)[:_LONGEST_CAUSE].rstrip(".")


def _names_in(reports: list[str]) -> set[str]:
    return {json.loads(report)[0] for report in reports}
