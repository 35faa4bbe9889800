"""Starts the process that does one job on an object store.

It runs with the experiment's Python and variables, which have the store's library and credentials. Being a process, it
can never block the scheduler, and keeps that library's threads and log lines out of a trial.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from harness.config.secrets import Secrets
from harness.errors import HarnessError

Action = Literal["check", "upload", "download", "download_newest", "delete", "measure"]
NOT_FOUND = 3  # an exit code
_LONGEST_PAUSE_SECONDS = 15


class StoreUnreachable(HarnessError):
    """The store does not answer, and may be back later."""


class NotInStore(HarnessError):
    """The store answers, and has nothing there."""


def is_url(location: str) -> bool:
    return "://" in location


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

    def start(self, action: Action, remote: Remote, *arguments: str) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [self.python, "-P", "-m", "harness.checkpoint.stores.transfer", action, remote.url, *arguments],
            env=self.environment,
            stdin=subprocess.PIPE,  # a command line is for all to see
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin as options:
            json.dump(remote.access, options)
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
        """Return what the job printed. A new try begins only within `retry_seconds` of the first failure."""
        deadline, pause = None, 0.5
        while True:
            code, cause = self._try(action, remote, arguments, on_progress)
            if code == 0:
                return cause
            if code == NOT_FOUND:
                raise NotInStore(f"{remote.url} does not exist")
            if deadline is None:
                deadline = time.monotonic() + retry_seconds
                on_first_failure(cause)
            if time.monotonic() + pause > deadline:
                raise StoreUnreachable(f"Cannot reach {remote.url}: {cause}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _try(
        self, action: Action, remote: Remote, arguments: tuple[str, ...], on_progress: Callable[[], None]
    ) -> tuple[int, str]:
        process = self.start(action, remote, *arguments)
        try:
            while True:
                on_progress()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    printed = process.communicate(timeout=0.5)[0].strip()
                    break
        finally:
            process.kill()
            process.wait()
        if process.returncode == 0:
            return 0, printed
        credentials = map(remote.access.get, ("key", "secret", "connection_string", "credential"))
        cause = Secrets(self.environment.items(), filter(None, credentials)).hide(printed)
        return process.returncode, cause.rstrip(".") or f"the transfer ended with code {process.returncode}"
