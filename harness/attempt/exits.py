"""Words for a process that ended without leaving an outcome."""

import signal


def describe_exit(subject: str, code: int) -> str:
    """`code` is negative for a signal."""
    if code >= 0:
        return f"{subject} exited with code {code} before the trial had ended."
    hint = " It may have run out of memory." if -code == signal.SIGKILL else ""
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"{subject} was killed by {name}.{hint}"
