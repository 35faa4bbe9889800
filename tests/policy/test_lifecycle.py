from types import SimpleNamespace

import pytest

from harness.errors import InputError
from harness.policy.lifecycle import EXPERIMENT_TRANSITIONS, Action, allows, closing_action, state_after
from harness.records import BUSY, ENDED, State, TrialRecord


def experiment(state):
    return SimpleNamespace(id=7, state=state)


def trial(state, is_invalid=False):
    return TrialRecord(3, 7, state, 0, {}, None, 0, 0, None, None, None, 0, is_invalid)


@pytest.mark.parametrize(
    ("actions", "end"),
    [
        ([Action.PAUSE, Action.FINISH_STOPPING], State.PAUSED),
        ([Action.PAUSE, Action.ACTIVATE], State.ACTIVE),
        ([Action.PAUSE, Action.FINISH_STOPPING, Action.PAUSE], State.PAUSED),
        ([Action.PAUSE, Action.COMPLETE], State.COMPLETED),
        ([Action.CANCEL, Action.KILL], State.STOPPING_KILLED),
        ([Action.KILL, Action.CANCEL], State.STOPPING_KILLED),
        ([Action.KILL, Action.FINISH_STOPPING, Action.KILL], State.CANCELED),
        ([Action.FAIL, Action.CONTINUE], State.ACTIVE),
        ([Action.COMPLETE, Action.DELETE, Action.DELETE], State.DELETING),
    ],
)
def test_where_actions_lead_an_active_experiment(actions, end):
    state = State.ACTIVE
    for action in actions:
        state = state_after(experiment(state), action)
    assert state is end


@pytest.mark.parametrize("start", State)
def test_no_state_keeps_an_experiment_from_being_deleted(start):
    reached = {start}
    for _ in State:
        reached |= {table[state] for table in EXPERIMENT_TRANSITIONS.values() for state in reached & table.keys()}
    assert State.DELETING in reached


def test_nothing_that_may_have_workers_is_deleted_and_only_continue_reopens():
    assert not any(allows(experiment(state), Action.DELETE) for state in BUSY)
    for state in (*ENDED, State.DELETING):
        reopening = {action for action, table in EXPERIMENT_TRANSITIONS.items() if table.get(state) in BUSY}
        assert reopening == (set() if state is State.DELETING else {Action.CONTINUE})


@pytest.mark.parametrize(
    ("record", "action", "message"),
    [
        (experiment(State.ACTIVE), Action.DELETE, "experiment 7: it is queued or running. Stop it first: `harness e"),
        (experiment(State.ERROR), Action.ACTIVATE, "it is ERROR. Use `harness experiment continue 7`."),
        (trial(State.COMPLETED), Action.KILL, "Cannot kill trial 3: it is COMPLETED."),
    ],
)
def test_a_refusal_names_the_state_and_the_fix(record, action, message):
    with pytest.raises(InputError, match=message):
        state_after(record, action)


@pytest.mark.parametrize(
    ("trials", "has_work", "action"),
    [
        ([trial(State.COMPLETED), trial(State.ERROR)], False, Action.COMPLETE),
        ([trial(State.COMPLETED, is_invalid=True), trial(State.ERROR)], False, Action.FAIL),
        ([trial(State.COMPLETED, is_invalid=True)], False, Action.COMPLETE),
        ([trial(State.CANCELED)], False, Action.ABANDON),
        ([trial(State.ACTIVE), trial(State.ERROR)], False, Action.FINISH_STOPPING),
        ([trial(State.COMPLETED)], True, Action.FINISH_STOPPING),
    ],
)
def test_what_becomes_of_an_experiment_without_workers(trials, has_work, action):
    assert closing_action(trials, has_work) is action
