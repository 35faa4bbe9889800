"""The scheduler's memory of a search gives the same answers as the store."""

import contextlib
import random

import pytest

from harness.policy.lifecycle import Action
from harness.records import State
from harness.scheduler.searches.decisions import create_trial, decide
from harness.scheduler.searches.history import SearchHistory, progress_of
from harness.service import control
from harness.store.store import Store


def answers(progress):
    wanting = [trial.id for trial in progress.ready_trials(set())]
    plans = progress.left_to_create(), progress.next_numbers(9), progress.has_unfinished_trials
    return progress.decisions(), wanting, plans


def befall(store, trial, progress, chance):
    fate, rungs, entered = chance.random(), progress.rungs_of(trial), progress.standing(trial)[0]
    if held := progress.held_at(trial):
        store.update(trial, batches=held.batches)
    elif fate < 0.1:
        store.transition(trial, Action.FAIL, message=str(fate))
    elif fate < 0.2:
        store.transition(trial, Action.COMPLETE, is_invalid=True)
    else:
        for rung in range(entered, min(entered + chance.choice([1, 1, 2]), len(rungs))):
            store.enter_rung(trial.id, rung, rungs[rung], chance.choice([None, *range(9)]))
        store.update(trial, batches=rungs[entered] - (fate > 0.8))
        if fate < 0.3:
            store.transition(trial, Action.COMPLETE)


@pytest.mark.parametrize(("seed", "repeats"), [*((seed, 1) for seed in range(8)), *((seed, 2) for seed in range(4))])
def test_whatever_befalls_the_trials(lab, seed, repeats):
    chance, store = random.Random(seed), lab.store
    searcher = {"name": "adaptive_asha", "divisor": 2, "max_rungs": 4, "stop_once": seed % 2 == 1}
    searcher |= {"max_trials": 40 // repeats, "repeats": repeats}
    experiment, history = store.experiment(lab.submit(batches=64, searcher=searcher)), SearchHistory(store)
    store.execute("PRAGMA synchronous = OFF")
    while (progress := decide(store, experiment, history)).has_unfinished_trials or any(progress.left_to_create()):
        for number in progress.next_numbers(2):
            create_trial(store, experiment, number)
        ready = progress.ready_trials(set())
        for trial in chance.sample(ready, min(len(ready), 3)):
            befall(store, trial, progress, chance)
        unfinished = [trial for trial in store.trials(experiment.id) if trial.state is State.ACTIVE]
        if unfinished and chance.random() < 0.1:
            with contextlib.closing(Store(store.home)) as command:
                control.kill_trial(command, chance.choice(unfinished).id)
        assert answers(history.progress(experiment)) == answers(progress_of(store, experiment))
    assert len(progress.trials) < 40 <= len(store.trials(experiment.id))
