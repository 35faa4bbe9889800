"""Words for a process that ended without leaving an outcome."""

import re
import signal

_LOST_A_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|NCCL.*(remote process|aborted)|Horovod has been shut down",
    re.DOTALL,
)


def tells_of_a_lost_peer(message: str) -> bool:
    return _LOST_A_PEER.search(message) is not None


def describe_exit(subject: str, code: int) -> str:
    """Return a sentence on how the process ended. `code` is negative for a signal."""
    if code >= 0:
        return f"{subject} exited with code {code} before the trial had ended."
    hint = " It may have run out of memory." if -code == signal.SIGKILL else ""
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"{subject} was killed by {name}.{hint}"
