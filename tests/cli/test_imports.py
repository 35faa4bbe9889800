"""What a command imports, which decides how soon it answers."""

import subprocess
import sys

# The modules are listed at the end, since `-X importtime` misses those that `importlib` is asked for.
COMMAND = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from harness.cli.main import main
main()
"""


def imported_by(harness, *arguments):
    command = [sys.executable, "-c", COMMAND, *arguments]
    done = subprocess.run(command, env=harness.environment, capture_output=True, text=True, check=True)
    return set(done.stderr.split())


def test_help_imports_no_command_and_no_model(harness):
    imported = imported_by(harness, "--help")
    assert "click" in imported
    assert not imported & {"pydantic", "harness.cli.experiment", "harness.store"}


def test_a_list_imports_nothing_that_only_running_or_describing_needs(harness):
    harness("experiment", "create", harness.config(), "--paused")
    imported = imported_by(harness, "experiment", "list")
    assert "harness.cli.experiment.listing" in imported
    assert not imported & {
        "harness.checkpoint.format.manifest",
        "harness.cli.experiment.show",
        "harness.executors",
        "harness.protocol.spec",
        "harness.service.queries.trials",
        "harness.service.recovery.repair",
        "pathspec",
    }
