"""What follows the end of an attempt. The scheduler and a batch job that restarts by itself both ask here."""

import enum
from dataclasses import dataclass, replace

from harness.config.experiment import ExperimentConfig
from harness.protocol.events import Ended
from harness.protocol.faults import Fault, RestartState

_LONGEST_DELAY_SECONDS = 300
# No attempt starts during an outage that the scheduler sees. So many in a row mean one that it does not see.
_MOST_OUTAGES_IN_A_ROW = 12


class NextStep(enum.Enum):
    COMPLETE = enum.auto()
    RESUME = enum.auto()  # from the newest checkpoint, after a pause
    WAIT = enum.auto()  # for the searcher's verdict
    WAIT_FOR_THE_DISK = enum.auto()  # and then resume
    REPLAY = enum.auto()  # at once and for free: to find or skip a batch that diverges, or to pass over damage
    RESTART = enum.auto()  # from the newest checkpoint, after a failure that counts against max_restarts
    FAIL = enum.auto()
    DIVERGE = enum.auto()


@dataclass(frozen=True)
class Decision:
    step: NextStep
    state: RestartState
    note: str | None = None  # for the trial's log
    delay: float = 0  # seconds until the next attempt may start


def decide(
    attempt: int,
    ending: Ended,
    state: RestartState,
    saved_batches: int,
    config: ExperimentConfig,
    waits_at_a_rung: bool = False,
) -> Decision:
    """Return what follows an attempt that ended that way, when the trial's furthest checkpoint is at that batch."""
    if saved_batches > state.saved_batches:
        state = replace(state, saved_batches=saved_batches, failures=0, outages=0, has_met_damage=False)
    match ending.outcome:
        case "completed":
            return Decision(NextStep.COMPLETE, state)
        case "invalid":
            return Decision(NextStep.COMPLETE, state, f"The trial raised InvalidHP: {ending.message}")
        case "held" | "paused":
            waits = ending.outcome == "held" or waits_at_a_rung
            return Decision(NextStep.WAIT if waits else NextStep.RESUME, state, ending.message)
    return _after_a_failure(attempt, ending, state, config)


def _after_a_failure(attempt: int, ending: Ended, state: RestartState, config: ExperimentConfig) -> Decision:
    """Deal with the faults that have rules of their own. Any other failure is a crash."""
    match ending.fault:
        case Fault("outage") if state.outages >= _MOST_OUTAGES_IN_A_ROW:
            note = (
                f"Attempt {attempt} failed, as did the {state.outages} before it, although the disk seemed to be back."
            )
            return Decision(NextStep.FAIL, state, f"{note} {ending.message}")
        case Fault("outage"):
            delay, note = back_off(state.outages, config), f"This failure spends no restart. {ending.message}"
            return Decision(NextStep.WAIT_FOR_THE_DISK, replace(state, outages=state.outages + 1), note, delay)
        case Fault("damage") if not state.has_met_damage:
            note = f"{ending.message} Looking for an intact checkpoint, which spends no restart."
            return Decision(NextStep.REPLAY, replace(state, has_met_damage=True), note)
        case Fault("nonfinite", batch=int(batch)) if batch != state.suspect_until:
            note = f"{ending.message} Replaying from the last checkpoint, to find the batch that did it."
            return Decision(NextStep.REPLAY, replace(state, suspect_until=batch), note)
        case Fault("skippable", skips=skips) if not set(skips) <= set(state.skipped_batches):
            skipping = replace(state, suspect_until=0, skipped_batches=state.skipped_batches + skips)
            return Decision(NextStep.REPLAY, skipping, ending.message)
        case Fault("nonfinite" | "skippable" | "diverged"):  # Another replay would find nothing new.
            return Decision(NextStep.DIVERGE, state, ending.message)
    return _after_a_crash(attempt, ending, state, config)


def _after_a_crash(attempt: int, ending: Ended, state: RestartState, config: ExperimentConfig) -> Decision:
    if ending.outcome == "broken":
        why = "a restart would not help"
    elif ending.fault is not None and ending.fault == state.last_exception:
        why = "it raised the same exception at the same batch before, so a restart would only repeat it"
    elif state.failures >= config.max_restarts:
        why = f"max_restarts ({config.max_restarts}) is used up, with no new checkpoint in between"
    else:
        delay = back_off(state.failures, config)
        state = replace(state, failures=state.failures + 1, last_exception=ending.fault or state.last_exception)
        when = f" in {delay:g} seconds" if delay else ""
        note = (
            f"Attempt {attempt} failed, using restart {state.failures} of {config.max_restarts}{when}. {ending.message}"
        )
        return Decision(NextStep.RESTART, state, note, delay)
    first_line = (ending.message or "").partition("\n")[0]
    return Decision(NextStep.FAIL, state, f"Attempt {attempt} failed, and {why}. {first_line}")


def back_off(earlier_failures: int, config: ExperimentConfig) -> float:
    """Return the seconds to wait after a failure. The first in a row is most likely a kill, and needs no wait."""
    if not earlier_failures:
        return 0
    first = config.runtime.restart_delay_seconds
    return min(first * 2.0 ** min(earlier_failures - 1, 64), max(first, _LONGEST_DELAY_SECONDS))


@dataclass(frozen=True)
class Evidence:
    """All that is known of why an attempt ended."""

    reported: Ended | None  # the worker's own word
    observed: Ended  # what its executor saw
    was_killed: bool = False  # at the user's request
    predates_upgrade: bool = False  # the modules that it needs may have been replaced under it
    missing_metric: str | None = None  # why a search could not rank it, were it to complete now
    unread_hyperparameters: str | None = None  # why its result would say nothing of its sample
    trunk: tuple[int, int] | None = None  # where a fork's replay of its parent was to pause, and how far it has saved
    outage: str | None = None  # why the home or the storage cannot be written now


def ending_of(evidence: Evidence) -> Ended:
    """Return the ending that counts."""
    ending = evidence.reported or evidence.observed
    if evidence.reported is None and evidence.was_killed:
        return Ended("paused", "The worker was killed on request.")
    if ending.has_failed and evidence.predates_upgrade:
        excuse = "trial-harness was upgraded during this attempt, so its failure spends no restart."
        return Ended("paused", f"{excuse} {ending.message}")
    if evidence.trunk and evidence.trunk[1] > evidence.trunk[0]:  # Another replay would pass that batch again.
        until, saved = evidence.trunk
        cause = f"The parent's script cannot stop at batch {until}, and its replay went on to {saved}."
        return Ended("broken", f"{cause} Fork with --at-batch {saved}.")
    if ending.outcome == "completed" and evidence.trunk:  # The parent's end is not the fork's.
        until, saved = evidence.trunk
        cause = f"The replay of the parent ended at batch {saved}, and the parent had gone on to {until}."
        return Ended("paused") if saved == until else Ended("broken", f"{cause} Fork at a batch that it has saved.")
    if ending.outcome == "completed" and evidence.missing_metric:
        return Ended("broken", evidence.missing_metric)
    if ending.outcome in ("completed", "held") and evidence.unread_hyperparameters:
        return Ended("broken", evidence.unread_hyperparameters)
    return ending.during(evidence.outage)
