"""The spans and the standings always say what the reports themselves say, whatever has been written."""

import json
import math
import random

import pytest

from harness.config.loading import override_config
from harness.policy.lifecycle import Action
from harness.protocol.events import MetricsReported, ScriptReported
from harness.records import CheckpointRecord, CheckpointState, State
from harness.scheduler.searches.decisions import create_trial
from harness.scheduler.searches.history import progress_in_brief, progress_of
from harness.service.queries import experiments
from harness.service.queries.charts.curves import Metric, Window, curves
from harness.store.summaries.span_table import NEVER
from harness.store.summaries.spans import merged, span_of_report

LOSS = [Metric(group="training", name="loss")]


def report(store, values, first=0, every=1):
    with store.transaction():
        for number, value in enumerate(values, start=first):
            event = MetricsReported(number, "training", (number + 1) * every, {"loss": value}, time=1000 + 2 * number)
            store.add_report(1, number, event)


def assert_spans_match_the_reports(store, first, last, at_least):
    rows = [row for row in store.metrics(1, "training") if first <= row.batches <= last]
    spans = store.spans(1, "training", first, last, at_least)
    assert bool(spans) == bool(rows)
    if rows:
        expected = merged([span_of_report(row.batches, row.reported_at, row.metrics) for row in rows]).extents
        for name, (count, mean, *points) in merged(spans).extents.items():
            assert (count, mean) == pytest.approx(expected[name][:2])
            assert json.dumps(points) == json.dumps(expected.pop(name)[2:])
        assert not expected


@pytest.mark.parametrize("seed", range(4))
def test_spans_follow_reports_that_are_added_superseded_and_merged(lab, seed):
    store, draw, number = lab.store, random.Random(seed), 0
    lab.submit()
    for _ in range(40):
        if (deed := draw.random()) < 0.6:
            values = [
                draw.choice([draw.gauss(0, 1)] * 50 + [math.nan, math.inf, "text"]) for _ in range(draw.randrange(120))
            ]
            report(store, values, first=number)
            number += len(values)
        elif deed < 0.75:
            with store.transaction():
                store.forget_reports(1, number := max(number - draw.randrange(100), 0))
        else:
            with store.transaction():
                own = {draw.choice(["loss", "other"]): draw.gauss(0, 9)}
                store.add_script_report(
                    1, ScriptReported("training", draw.randint(0, number), own, draw.random() < 0.3)
                )
        assert_spans_match_the_reports(store, -NEVER, NEVER, 1)
        assert_spans_match_the_reports(
            store, *sorted(draw.randint(0, number) for _ in range(2)), draw.choice([1, 5, 50])
        )
    assert len(store.spans(1, "training", -NEVER, NEVER, 1)) < 60 < number / 10


def test_a_thinned_curve_keeps_every_spike_and_a_zoom_gives_every_report(lab):
    lab.submit()
    values = [math.sin(index / 500) for index in range(20_000)]
    spikes = {1: -7, 4096: 9, 4200: -9, 12_345: 5, 19_998: 8}
    for index, value in (spikes | {15_000: math.nan}).items():
        values[index] = value
    report(lab.store, values, every=10)

    (curve,) = curves(lab.store, [1], LOSS, Window(parts=100))
    drawn = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(drawn) <= 204
    assert curve["x"] == sorted(drawn)
    assert all(values[x // 10 - 1] == y for x, y in drawn.items())
    assert {(index + 1) * 10 for index in (0, *spikes, 19_999)} <= drawn.keys()
    assert curve["not_finite"] == [150_010]
    means = curve["means"]
    assert sum(means["count"]) == 19_999
    assert sum(y * n for y, n in zip(means["y"], means["count"], strict=True)) == pytest.approx(
        sum(filter(math.isfinite, values))
    )

    (zoomed,) = curves(lab.store, [1], LOSS, Window("batches", 40_905, 41_000, 100))
    assert (zoomed["x"], zoomed["y"], zoomed["means"]) == (list(range(40_900, 41_011, 10)), values[4089:4101], None)
    (by_time,) = curves(lab.store, [1], LOSS, Window("seconds", 8191, 8195, 100))
    assert (by_time["x"], by_time["y"]) == ([8190, 8192, 8194, 8196], values[4095:4099])


def test_epochs_have_fractions_while_they_are_equally_long(lab):
    lab.submit()
    store = lab.store
    for number, (batches, epochs) in enumerate([(5, 0), (10, 1), (25, 2)]):
        store.add_report(1, number, MetricsReported(number, "training", batches, {"loss": 1, "epochs": epochs}))
    for length, expected in ((10, [0.5, 1, 2.5]), (4, [0, 1, 2]), (None, [0, 1, 2])):
        store.update(store.trial(1), epoch_length=length)
        assert curves(store, [1], LOSS, Window("epochs"))[0]["x"] == expected


def change_something(store, draw, counts):
    trial = store.trial(draw.randint(1, 12))
    value = draw.choice([0, 1, 2, 0.5, 1.5, -1, math.nan, math.inf, -math.inf, None, 10**400])
    metrics, number = {"loss": value, "other": draw.random()}, counts[trial.id]
    match draw.choice(["validate"] * 5 + ["resume", "save", "collect", "end", "rank otherwise"]):
        case "validate":
            store.add_report(trial.id, number, MetricsReported(number, "validation", number + 1, metrics))
            counts[trial.id] += 1
        case "resume":
            counts[trial.id] = draw.randint(0, number)
            store.forget_reports(trial.id, counts[trial.id])
        case "save":
            columns = {"state": "COMPLETED", "storage": "", "size": 1, "reason": "end", "created_at": ""}
            store.insert(
                CheckpointRecord, uuid=str(draw.random()), trial_id=trial.id, batches=number, metrics=metrics, **columns
            )
        case "collect":
            for checkpoint in store.checkpoints(trial.id)[:1]:
                store.update(checkpoint, state=CheckpointState.DELETED)
        case "end" if trial.state is State.ACTIVE:
            action = draw.choice([Action.COMPLETE, Action.FAIL])
            store.transition(trial, action, has_diverged=action is Action.FAIL and draw.random() < 0.5)
        case "end":
            store.reopen(trial)
        case "rank otherwise":
            override = draw.choice(["metric=loss", "metric=other", "smaller_is_better=true", "smaller_is_better=false"])
            store.update(
                store.experiment(1), config=override_config(store.experiment(1).config, [f"searcher.{override}"])
            )


@pytest.mark.parametrize("repeats", [1, 3])
def test_standings_rank_as_the_reports_do_after_any_commit(lab, repeats):
    store, draw, counts = lab.store, random.Random(repeats), dict.fromkeys(range(1, 13), 0)
    lab.submit(searcher={"name": "random", "max_trials": 12 // repeats, "repeats": repeats})
    for number in range(1, 12):
        create_trial(store, store.experiment(1), number)
    for _ in range(150):
        with store.transaction():
            for _ in range(draw.randint(1, 3)):
                change_something(store, draw, counts)
        searcher, trials = store.experiment(1).config.searcher, store.trials(1)
        for trial in trials:
            assert repr(store.recorded_best(trial.id)) == repr(store.best_validation(trial.id, searcher))
        expected = [min(trial.id for trial in sample.trials) for sample in store.ranked_samples(trials, searcher)]
        assert [sample.trial_id for sample in store.samples_best_first(1)] == expected


def test_progress_in_brief_agrees_with_the_whole_throughout_a_search(lab):
    searcher = {"name": "adaptive_asha", "metric": "score", "max_trials": 9, "divisor": 2, "max_length": {"batches": 8}}
    hparams = {"x": {"type": "double", "minval": 0, "maxval": 1}}
    lab.submit("searched:Scored", hparams=hparams, searcher=searcher, data={"invalid_above": 0.8})
    store, left_out = lab.store, set()

    def agrees_and_has_ended():
        experiment = store.experiment(1)
        brief, whole = progress_in_brief(store, experiment), progress_of(store, experiment)
        assert (brief.created, brief.left_to_create(), brief.room()) == (
            whole.created,
            whole.left_to_create(),
            whole.room(),
        )
        assert brief.ready_trials(()) == whole.ready_trials(())
        left_out.update(trial.state for trial in whole.trials if trial not in brief.trials)
        return experiment.state is State.COMPLETED

    lab.until(agrees_and_has_ended)
    assert left_out == {State.ACTIVE, State.COMPLETED}
    assert experiments.summary(store, 1)["progress"] == 1


def steps_of_sqlite(store, deed):
    """Count the work, which unlike its time is the same on every machine."""
    steps = []
    store._connection.set_progress_handler(lambda: steps.append(1), 10)
    with store.transaction():
        deed()
    store._connection.set_progress_handler(None, 0)
    return len(steps)


def test_a_scripts_report_costs_the_same_however_many_came_before(lab):
    store, costs = lab.store, []
    lab.submit()

    def add(step, **metrics):
        return lambda: store.add_script_report(1, ScriptReported("validation", step, metrics, is_first=False))

    for first, end in ((1, 600), (601, 6000)):
        with store.transaction():
            for step in range(first, end):
                add(step, loss=1 / step)()
        deeds = add(end, loss=1 / end), add(end, accuracy=1), add(3, per_epoch=1)
        costs.append([steps_of_sqlite(store, deed) for deed in deeds])
    assert all(many < 2 * few for few, many in zip(*costs, strict=True)), costs
    assert store.recorded_best(1) == (1 / 6000, 6000)


def test_spans_follow_steps_that_come_in_any_order(lab):
    store, steps = lab.store, [*range(0, 3000, 100), *random.Random(0).sample(range(3000), 1500)]
    lab.submit()
    for start in range(0, len(steps), 30):
        with store.transaction():
            for step in steps[start : start + 30]:
                store.add_script_report(1, ScriptReported("training", step, {"loss": math.sin(step)}, is_first=False))
        assert_spans_match_the_reports(store, -NEVER, NEVER, 1)
    assert max(span.extents["loss"][0] for span in store.spans(1, "training", -NEVER, NEVER, 20)) <= 64


def test_reports_that_only_sometimes_tell_their_epoch_have_no_curve_by_epoch(lab):
    lab.submit()
    for step in range(101):
        metrics = {"loss": 1} | ({"epochs": step / 50} if step % 50 == 0 else {})
        lab.store.add_script_report(1, ScriptReported("training", step, metrics, is_first=False))
    assert [len(curves(lab.store, [1], LOSS, Window(axis))) for axis in ("batches", "epochs")] == [1, 0]
