"""What the scheduler tells a warm process: what to import, and those variables that can still be set afterwards."""

from collections.abc import Mapping

from harness.protocol.attempt_folder import ATTEMPT_VARIABLE

LONGEST_MESSAGE = 1 << 16
# One of these is a warm process's first argument. Modules follow FOR_A_CLASS, and import statements FOR_A_COMMAND.
FOR_A_CLASS, FOR_A_COMMAND = "class", "command"
_OF_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")


def early_and_late(environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Split the variables. A library may read any early one as it loads, so workers of one warm process share those."""
    late = {k: v for k, v in environment.items() if k in (ATTEMPT_VARIABLE, *_OF_THE_SHELL) or k.startswith("DET_")}
    return {name: value for name, value in environment.items() if name not in late}, late
