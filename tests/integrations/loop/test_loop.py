"""Plain loops with `harness.Loop`."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import harness
from harness import client
from harness.service.queries.outcome import notes_on_the_metric
from tests.support.lab import resume_from, warm_start
from tests.support.scripts import cases, ends_of, on_ranks
from trial_api import TrialError

SCRIPT = "script_loop"


@pytest.mark.slow
@cases(
    ((), [2, 5, 15], [14]),
    (("functions", "persistent"), [3, 5, 8], [14]),
    (("steps",), [5, 14], [11]),
    (("steps", "stream", "workers"), [3, 10], []),
    (("folds",), [6, 10, 14], [7]),
    (("swallows",), [10], []),
    (("accelerate", "workers"), [3, 5], []),
    (("accelerate", "stream"), [3, 7], []),
)
def test_it_resumes_exactly(scripts, variant, pauses, kills):
    _, rough = scripts.check_exact(SCRIPT, *variant, pauses=pauses, kills=kills)
    assert "Checkpoints leave these out" not in rough.log
    assert max(each["size"] for each in rough.checkpoints) < 1_000_000  # The step's temporaries are larger.


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "ranks"), [(("functions", "ddp"), 3), (("accelerate",), 2)])
def test_it_resumes_exactly_on_several_ranks(scripts, variant, ranks):
    scripts.check_exact(SCRIPT, *variant, pauses=[7], **on_ranks(ranks))


@pytest.mark.slow
def test_a_pause_waits_for_the_epoch_if_the_script_counts_batches_in_another_way(scripts):
    _, paused = scripts.check_exact(SCRIPT, "sliced", pauses=[2])
    assert "Checkpoints and pauses wait for the start of an epoch" in paused.log
    assert min(paused.saved_at()) == 4


@pytest.mark.slow
def test_a_pause_waits_for_the_epoch_if_a_statement_holds_a_result_while_it_trains(scripts):
    _, paused = scripts.check_exact(SCRIPT, "one statement", pauses=[7])
    assert "before any other call in its statement" in paused.log


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_best_checkpoint_has_the_weights_that_were_validated_at_the_top_of_a_step(scripts, lab, ranks):
    variant, keys = (("ddp",), on_ranks(ranks)) if ranks > 1 else ((), {})
    for result in scripts.check_exact(SCRIPT, "validates first", *variant, pauses=[4], kills=[6], **keys):
        best = result.trial["best_checkpoint"]
        exported = load_file(client.export_checkpoint(best["path"], lab.folder / f"{result.id}.safetensors"))
        torch.testing.assert_close(exported, torch.load(result.working_folder / "validated-4.pt"), rtol=0, atol=0)
        assert best["batches"] == 4


def test_without_room_for_a_copy_only_a_checkpoint_of_changed_weights_loses_its_metrics(scripts, lab):
    module = "harness.integrations.loop.reported_weights"
    lab.write("tight.py", f"import {module} as kept\nkept.has_room_for = lambda size: False\nimport script_loop")
    changed = scripts.run("tight", "validates first")
    assert changed.saved_at("validation") == [1, 4]
    assert changed.trial["best_checkpoint"] is None
    assert scripts.run("tight", "steps").trial["best_checkpoint"] is not None


def test_a_variable_that_cannot_be_saved_is_named_as_the_script_has_it(lab):
    lines = "import torch, harness", "it = (each for each in range(9))", "loop = harness.Loop(torch.nn.Linear(1, 1))"
    lab.write("train.py", "\n".join([*lines, "for step in loop.steps(2):", "    harness.report(loss=next(it))"]))
    assert "the variable it changes during training" in lab.run("python train.py").log


@pytest.mark.slow
def test_a_report_between_trainings_stands_if_a_resume_gets_another_from_an_overwritten_file(scripts):
    paused = scripts.run(SCRIPT, "folds", "shares a file", pauses=[6])
    assert paused.history("score", "test") == [(4, "0"), (8, "1"), (12, "2"), (16, "3")]
    assert not paused.trial["exact"]
    assert "after its training 1, the resumed script reported another score" in paused.log


@pytest.mark.slow
def test_a_break_saves_the_end_and_an_exception_does_not(scripts, lab):
    assert scripts.run(SCRIPT, "functions").saved_at("end") == [15]
    lab.write(
        "sour.py", "import script_parts\nscript_parts.during_step = lambda step: 1 / (step - 7)\nimport script_loop"
    )
    failed = scripts.run("sour", "functions", expect="ERROR")
    assert (failed.saved_at(), failed.trial["message"].partition(":")[0]) == ([5], "ZeroDivisionError")


@pytest.mark.slow
def test_it_goes_on_from_a_checkpoint_and_to_a_greater_length(scripts, lab):
    calm = scripts.run(SCRIPT, checkpoint_storage={"save_trial_latest": 9}, min_checkpoint_period={"batches": 7})
    (halfway,) = (each["path"] for each in calm.checkpoints if each["batches"] == 7)
    assert ends_of(scripts.run(SCRIPT, start=resume_from(halfway))) == ends_of(calm)
    warmed = scripts.run(SCRIPT, start=warm_start(calm.final))
    assert warmed.history("eval_loss", "validation")[0][1] < calm.history("eval_loss", "validation")[0][1]
    short = scripts.run(SCRIPT, searcher={"max_length": {"epochs": 2}})
    assert [end["step"] for end in ends_of(short)] == [10]
    assert ends_of(lab.resume(short, "searcher.max_length.epochs=3"))[1:] == ends_of(calm)


@pytest.fixture
def loop():
    return harness.Loop(torch.nn.Linear(1, 1))


def test_by_itself_it_gives_every_record_once_in_each_epoch_and_saves_nothing(loop, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / "home"))
    loader, orders = DataLoader(range(12), 5, shuffle=True), {}
    for epoch in loop.epochs(range(1, 3)):
        batches = loop.batches(loader)
        assert (len(batches), batches.dataset) == (3, loader.dataset)
        orders[epoch] = torch.cat(list(batches)).tolist()
    assert sorted(orders[1]) == sorted(orders[2]) == list(range(12))
    assert orders[1] != orders[2]
    taken = []
    for step, batch in loop.steps(4, [7, 8, 9]):
        taken.append((step, batch))
    assert taken == [(0, 7), (1, 8), (2, 9), (3, 7)]
    assert not (tmp_path / "home").exists()


def without_epochs(loop):
    for _ in range(2):
        loop.batches([1])


def without_batches(loop):
    for _ in loop.epochs(2):
        pass


def zipped(loop):
    for _ in zip(loop.steps(2), [1, 2], strict=False):
        pass


def nested(loop):
    for _ in loop.epochs(2):
        for _ in loop.steps(2):
            pass


def with_a_generator(loop):
    for _ in loop.steps(2, iter([1])):
        pass


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (without_epochs, "outside `for epoch in loop.epochs"),
        (without_batches, "Epoch 0 has not called loop.batches"),
        (zipped, "could not put the statement that takes loop.steps"),
        (nested, "inside another training loop"),
        (with_a_generator, "no batch on pass 2"),
        (lambda loop: loop.epochs(2.5), "Give a whole number"),
        (lambda loop: harness.Loop(torch.nn.Linear(1, 1), 0.1), "given a float, which has no state_dict"),
        (lambda loop: harness.Loop(), "given no model"),
    ],
)
def test_what_could_not_resume_is_refused_at_once(loop, misuse, message):
    with pytest.raises(TrialError, match=message):
        misuse(loop)


def test_a_loss_that_is_reported_after_the_loop_does_not_stand_for_the_validations(lab):
    lines = "import torch, harness", "for step in harness.Loop(torch.nn.Linear(1, 1)).steps(2):"
    lab.write("train.py", "\n".join([*lines, "    harness.report(val_loss=2 + step)", "harness.report(test_loss=1)"]))
    assert lab.run("python train.py").trial["best_validation"] == {"metric": "loss", "value": 2, "batches": 1}


def test_a_metric_that_no_validation_has_is_told_with_one_that_they_have(lab):
    lab.write("train.py", "import harness\nharness.report(seen=3, val_acc=0.5)")
    lab.run("python train.py", searcher={"metric": "val_ac"})
    (note,) = notes_on_the_metric(lab.store, 1)
    assert note.endswith("add --config searcher.metric=val_acc.")
