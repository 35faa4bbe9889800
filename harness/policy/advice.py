"""The commands that a failed trial's message ends with."""

import shlex
from collections.abc import Sequence

from harness.records import AttemptRecord, ExperimentRecord, State, TrialRecord


def continue_with_code(experiment_id: int, folder: str) -> str:
    return f"harness experiment continue {experiment_id} --code {shlex.quote(folder)}"


def way_forward(
    experiment: ExperimentRecord,
    trial: TrialRecord,
    attempts: Sequence[AttemptRecord],
    has_saved: bool,
    is_attached: bool,
) -> str:
    """Return the lines that say how to examine the failure and how to go on, unless its message names a command."""
    if trial.state is not State.ERROR or not attempts or "harness experiment continue" in (trial.message or ""):
        return ""
    lines, fault = "", attempts[-1].fault
    is_a_class = not experiment.config.entry.is_a_command
    if fault is not None and fault.batch is not None and (is_a_class or trial.total_batches) and not is_attached:
        lines += f"\nTo examine it in the debugger: harness trial replay {trial.id} --pdb"
    if has_saved:
        lines += f"\nTo go on with mended code: {continue_with_code(experiment.id, experiment.code_path)}"
    return lines
