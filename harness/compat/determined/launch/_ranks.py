"""The grammar that the launchers share: `[OPTIONS --] (--trial module:Class | COMMAND...)`."""

import sys

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.log_lines import LOG_PREFIX
from harness.system.garbage import collect_rarely


def main(arguments: list[str], with_horovod: bool) -> int | str:
    """Run a launcher, and return an exit code or an error message for `sys.exit`."""
    arguments = [word for word in arguments if word != "--autohorovod"]
    if "--" in arguments and arguments[0].startswith("-"):
        options, arguments = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
        if options:
            print(f"{LOG_PREFIX}The launcher takes no options, so {' '.join(options)} is ignored.", file=sys.stderr)
    if arguments and arguments[0].startswith("--trial"):
        arguments = [sys.executable, "-m", f"{__package__}._trial", arguments[-1].removeprefix("--trial=")]
    if not arguments or arguments[0].startswith("-"):
        return "The launcher takes [OPTIONS --] and then --trial module:Class, or a command."
    if (folder := AttemptFolder.of_this_process()) is None:
        return "The launcher is for an experiment's entrypoint. Outside one, use torchrun."
    collect_rarely()
    from harness.worker.command.launcher import launch  # imports torch

    return launch(folder, arguments, with_horovod)
