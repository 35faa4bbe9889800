"""The scheduler's end of a warm process, which `harness.executors.local.warm_process` describes."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence

from harness.executors.local.warm_requests import LONGEST_MESSAGE


class WarmParent:
    def __init__(self, python: str, environment: dict[str, str], imports: Sequence[str]) -> None:
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", "-m", "harness.executors.local.warm_process", str(theirs.fileno()), *imports],
                cwd="/",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # if it fails, so will the cold start, into the trial's log
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.takes_more = self.is_there = True
        self.used_at = time.monotonic()  # when it last had a worker

    def fileno(self) -> int:
        return self._channel.fileno()

    def ask(self, variables: dict[str, str], lock: int) -> bool:
        try:
            socket.send_fds(self._channel, [json.dumps(variables).encode()], [lock])
        except OSError:
            return False
        return True

    def answers(self) -> Iterator[tuple[str, str, int]]:
        while self.is_there:
            try:
                raw = self._channel.recv(LONGEST_MESSAGE)
            except BlockingIOError:
                return
            except ConnectionError:  # it died with a request unread, and its answers are still to be had
                continue
            if raw:
                yield tuple(json.loads(raw))
            else:
                self.takes_more = self.is_there = False

    def close(self) -> None:
        """End the warm process. Its workers go on."""
        self.takes_more = self.is_there = False
        self._channel.close()
        self._process.kill()
        self._process.wait()
