"""The life cycle of experiments and trials. Every change of state is one entry of these two tables."""

import enum
from collections.abc import Sequence

from harness.errors import InputError
from harness.records import BUSY, ENDED, ExperimentRecord, State, TrialRecord


class Action(enum.StrEnum):
    # A user asks for these.
    PAUSE = "pause"
    ACTIVATE = "activate"
    CANCEL = "cancel"
    KILL = "kill"
    CONTINUE = "continue"
    DELETE = "delete"
    # The scheduler takes these, once no worker is left.
    FINISH_STOPPING = "stop"
    COMPLETE = "complete"
    FAIL = "fail"
    ABANDON = "abandon"


_RESUMABLE = (State.ACTIVE, State.STOPPING_PAUSED, State.PAUSED)
_ALREADY_KILLED = {State.STOPPING_KILLED: State.STOPPING_KILLED, State.CANCELED: State.CANCELED}

EXPERIMENT_TRANSITIONS: dict[Action, dict[State, State]] = {
    Action.PAUSE: dict.fromkeys(_RESUMABLE, State.STOPPING_PAUSED) | {State.PAUSED: State.PAUSED},
    Action.ACTIVATE: dict.fromkeys(_RESUMABLE, State.ACTIVE),
    Action.CANCEL: dict.fromkeys((*BUSY, State.PAUSED), State.STOPPING_CANCELED) | _ALREADY_KILLED,
    Action.KILL: dict.fromkeys((*BUSY, State.PAUSED), State.STOPPING_KILLED) | _ALREADY_KILLED,
    Action.CONTINUE: dict.fromkeys((*ENDED, State.PAUSED), State.ACTIVE),
    Action.DELETE: dict.fromkeys((*ENDED, State.PAUSED, State.DELETING), State.DELETING),
    Action.FINISH_STOPPING: {
        State.STOPPING_PAUSED: State.PAUSED,
        State.STOPPING_CANCELED: State.CANCELED,
        State.STOPPING_KILLED: State.CANCELED,
    },
    Action.COMPLETE: dict.fromkeys(BUSY, State.COMPLETED),
    Action.FAIL: dict.fromkeys(BUSY, State.ERROR),
    Action.ABANDON: dict.fromkeys(BUSY, State.CANCELED),
}

# A trial stays active while its experiment is paused.
TRIAL_TRANSITIONS: dict[Action, dict[State, State]] = {
    Action.KILL: dict.fromkeys((State.ACTIVE, State.CANCELED), State.CANCELED),
    Action.CONTINUE: dict.fromkeys((State.ACTIVE, *ENDED), State.ACTIVE),
    Action.COMPLETE: {State.ACTIVE: State.COMPLETED},
    Action.FAIL: {State.ACTIVE: State.ERROR},
}

_FIXES = {
    Action.ACTIVATE: "Use `harness experiment continue {id}`.",
    Action.CONTINUE: "Wait for it, or use `harness experiment pause {id}`.",
    Action.DELETE: "Stop it first: `harness experiment kill {id}`.",
}


def allows(record: ExperimentRecord | TrialRecord, action: Action) -> bool:
    return record.state in _transitions(record, action)


def state_after(record: ExperimentRecord | TrialRecord, action: Action) -> State:
    """Return the state that the action leads to, or raise InputError if the present state does not allow it."""
    if not allows(record, action):
        raise refusal(record, action, _FIXES.get(action, "").format(id=record.id))
    return _transitions(record, action)[record.state]


def _transitions(record: ExperimentRecord | TrialRecord, action: Action) -> dict[State, State]:
    table = TRIAL_TRANSITIONS if isinstance(record, TrialRecord) else EXPERIMENT_TRANSITIONS
    return table.get(action, {})


def refusal(record: ExperimentRecord | TrialRecord, verb: str, fix: str) -> InputError:
    kind = "trial" if isinstance(record, TrialRecord) else "experiment"
    state = "queued or running" if record.state is State.ACTIVE else record.state
    return InputError(f"Cannot {verb} {kind} {record.id}: it is {state}. {fix}".strip())


def closing_action(trials: Sequence[TrialRecord], has_work: bool) -> Action:
    """Return what becomes of an experiment that has no worker left and is to start none."""
    if has_work or any(trial.state is State.ACTIVE for trial in trials):
        return Action.FINISH_STOPPING
    states = {trial.state for trial in trials if not trial.is_invalid}
    if states == {State.ERROR}:
        return Action.FAIL
    return Action.ABANDON if states == {State.CANCELED} else Action.COMPLETE
