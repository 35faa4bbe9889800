"""The process that makes one attempt at a trial: `python -m harness.worker.entry FOLDER LOCK_DESCRIPTOR`."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended, EventWriter
from harness.protocol.spec import AttemptSpec
from harness.system.disks import outage_of
from harness.system.garbage import importing_for_good
from harness.system.locks import sign
from harness.worker.command.runner import run_command
from harness.worker.fast_exit import fast_exit
from harness.worker.preparation import prepare_working_folder


def work(folder: AttemptFolder) -> bool:
    """Make the attempt, and leave its outcome in the events whatever happens. Return whether it went well."""
    spec = AttemptSpec.read(folder.spec)
    ended = prepare_working_folder(folder, spec) or _run(folder, spec)
    if ended is None:
        return True
    if ended.has_failed:
        ended = ended.during(outage_of(*spec.folders_written))
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    EventWriter(folder.events).emit(ended)
    return not ended.has_failed


def _run(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    if spec.config.entry.is_a_command:
        return run_command(folder, spec)
    with importing_for_good():
        from harness.worker.class_runner import run_class  # imports torch, which a command may not need

    return run_class(folder, spec)


def _keep_lock_to_ourselves(descriptor: int) -> None:
    """Keep child processes from inheriting the lock, which has to show whether this process is alive."""
    sign(descriptor, os.getpid())  # in case the scheduler died before it could
    os.set_inheritable(descriptor, False)
    held = [descriptor]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)


def main(folder: AttemptFolder, lock: int) -> None:
    _keep_lock_to_ourselves(lock)
    if folder.abort.exists():  # it was killed before it had a process
        os.kill(os.getpid(), signal.SIGKILL)
    spec = AttemptSpec.read(folder.spec)
    with contextlib.suppress(OSError):  # for `top`, since a forked worker has the warm process's command line
        Path("/proc/self/comm").write_text(f"trial-{spec.trial_id}")
    del sys.argv[1:]  # a trial may parse them
    fast_exit(0 if work(folder) else 1)


if __name__ == "__main__":
    main(AttemptFolder(Path(sys.argv[1])), int(sys.argv[2]))
