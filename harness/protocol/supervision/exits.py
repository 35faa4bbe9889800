"""Exit codes, and words for a process that ended without leaving an outcome."""

import os
import re
import signal

from harness.system.memory import describe_use, oom_kills

PAUSED_EXIT = os.EX_TEMPFAIL  # not 0, so that a shell does not go on to what follows `&&`
ANOTHER_RANK_FAILED = "Another rank has failed."
USE_LESS_MEMORY = "Lower the batch size or the loader's num_workers, or run fewer trials at once."
_LOST_A_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|NCCL.*(remote process|aborted)|Horovod has been shut down",
    re.DOTALL,
)


def tells_of_a_lost_peer(message: str) -> bool:
    return message == ANOTHER_RANK_FAILED or _LOST_A_PEER.search(message) is not None


class ExitWatch:
    """Make one before a process starts. It can then tell whether the kernel killed that for lack of memory."""

    def __init__(self) -> None:
        self._oom_kills = oom_kills()

    @property
    def memory_ran_out(self) -> bool:
        return oom_kills() > self._oom_kills

    def describe(self, subject: str, code: int, peak_bytes: int) -> str:
        """Return how the process ended. `code` is negative for a signal."""
        if code >= 0:
            return f"{subject} exited with code {code} before the trial had ended."
        if -code != signal.SIGKILL:
            name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
            return f"{subject} was killed by {name}."
        used = describe_use(peak_bytes)
        if self.memory_ran_out:
            return f"{subject} ran out of memory, and the kernel killed it. It had used {used}. {USE_LESS_MEMORY}"
        return (
            f"{subject} was killed by SIGKILL. Another process sent that, or it ran out of memory, having used {used}."
        )
