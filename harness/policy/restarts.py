"""What follows the end of an attempt. The scheduler and a batch job that restarts by itself both ask here."""

import enum
from dataclasses import dataclass

from harness.protocol.events import Ended, Outcome


class NextStep(enum.Enum):
    COMPLETE = enum.auto()
    RESUME = enum.auto()  # from the newest checkpoint, spending no restart
    WAIT = enum.auto()  # for the searcher's verdict
    RESTART = enum.auto()
    FAIL = enum.auto()


def next_step(outcome: Outcome, restarts_left: int, waits_at_a_rung: bool = False) -> NextStep:
    if outcome in ("completed", "invalid"):
        return NextStep.COMPLETE
    if outcome == "held" or (outcome == "paused" and waits_at_a_rung):
        return NextStep.WAIT
    if outcome == "paused":
        return NextStep.RESUME
    return NextStep.RESTART if outcome == "failed" and restarts_left > 0 else NextStep.FAIL


@dataclass(frozen=True)
class Evidence:
    """All that is known of why an attempt ended."""

    reported: Ended | None  # the worker's own word
    observed: Ended  # what its executor saw
    was_killed: bool = False  # at the user's request
    predates_upgrade: bool = False  # the modules that it needs may have been replaced under it
    missing_metric: str | None = None  # why a search could not rank it, were it to complete now


def ending_of(evidence: Evidence) -> Ended:
    """Return the ending that counts."""
    ending = evidence.reported or evidence.observed
    if evidence.reported is None and evidence.was_killed:
        return Ended("paused", "The worker was killed on request.")
    if ending.outcome in ("failed", "broken") and evidence.predates_upgrade:
        excuse = "trial-harness was upgraded during this attempt, so its failure spends no restart."
        return Ended("paused", f"{excuse} {ending.message}")
    if ending.outcome == "completed" and evidence.missing_metric:
        return Ended("broken", evidence.missing_metric)
    return ending


def log_line(ending: Ended, attempt: int, restarts: int, max_restarts: int) -> str | None:
    """Return what the trial's log says of that ending, after which `restarts` were already spent."""
    match next_step(ending.outcome, max_restarts - restarts):
        case NextStep.COMPLETE:
            return f"The trial raised InvalidHP: {ending.message}" if ending.outcome == "invalid" else None
        case NextStep.RESTART:
            return f"Attempt {attempt} failed, using restart {restarts + 1} of {max_restarts}. {ending.message}"
        case NextStep.FAIL:
            is_broken = ending.outcome == "broken"
            why = "a restart would not help" if is_broken else f"max_restarts ({max_restarts}) is used up"
            first_line = (ending.message or "").partition("\n")[0]
            return f"Attempt {attempt} failed, and {why}. {first_line}"
    return ending.message
