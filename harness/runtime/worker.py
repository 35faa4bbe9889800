"""The process that makes one attempt at a trial: `python -m harness.runtime.worker FOLDER LOCK_DESCRIPTOR`."""

import os
import sys
from pathlib import Path

from harness.attempt.events import Ended, EventWriter
from harness.attempt.folder import AttemptFolder
from harness.attempt.spec import AttemptSpec
from harness.locks import sign
from harness.runtime.commands.runner import run_command


def work(folder: AttemptFolder) -> bool:
    """Make the attempt, and leave its outcome in the events whatever happens. Returns whether it went well."""
    spec = AttemptSpec.read(folder.spec)
    ended: Ended | None
    if spec.config.entry.trial_class is None:
        ended = run_command(folder, spec)
    else:
        from harness.runtime.class_runner import run_class  # imports torch, which a command may not need

        ended = run_class(folder, spec)
    if ended is None:
        return True
    sys.stderr.flush()
    EventWriter(folder.events).emit(ended)
    return ended.outcome not in ("failed", "broken")


def _keep_lock_to_ourselves(descriptor: int) -> None:
    """The lock says that this process lives, so its children must not hold it."""
    sign(descriptor, os.getpid())  # in case the scheduler died before it could
    os.set_inheritable(descriptor, False)
    held = [descriptor]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)


if __name__ == "__main__":
    _keep_lock_to_ourselves(int(sys.argv[2]))
    attempt_folder = AttemptFolder(Path(sys.argv[1]))
    del sys.argv[1:]  # a trial may parse them
    sys.exit(0 if work(attempt_folder) else 1)
