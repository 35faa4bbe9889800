import json
import shutil

import pytest
import torch

from harness import client, load_trial
from harness.errors import HarnessError, InputError
from harness.service.shipping import evaluation, exporting
from tests.support.lab import make_config

TUNABLE = "branching:Tunable"
ALL_KEPT = {"checkpoint_policy": "all", "checkpoint_storage": {"save_trial_latest": 9}}
slow = pytest.mark.slow


@pytest.fixture
def score(lab, executor, monkeypatch):
    """Evaluates with the warm process that the tests share."""
    monkeypatch.setattr(evaluation, "LocalExecutor", lambda: executor)
    monkeypatch.setattr(executor, "close", lambda: None)
    return lambda path, *more, **keys: evaluation.evaluate(lab.store, evaluation.Request(str(path), *more, **keys))


def recorded(checkpoint):
    return {
        name: value for name, value in checkpoint["validation_metrics"].items() if name not in ("batches", "epochs")
    }


def test_a_checkpoint_scores_what_its_validation_did_and_the_home_stays_as_it_was(lab, score):
    result = lab.run(TUNABLE, 6, min_validation_period={"batches": 4}, **ALL_KEPT)
    (lab.code / "branching.py").unlink()
    before = sorted(lab.store.home.root.rglob("*"))
    for checkpoint in result.checkpoints:
        found = score(checkpoint["path"])
        assert (found["metrics"], found["batches"], found["trial_id"]) == (
            recorded(checkpoint),
            checkpoint["batches"],
            1,
        )
    assert score(result.final, split="test")["metrics"]["index"] == 1
    assert score(result.final, overrides=["data.records=11"])["metrics"]["index"] == 5
    with pytest.raises(HarnessError, match=r"Tunable has no build_dev_data_loader\(\)"):
        score(result.final, split="dev")
    assert sorted(lab.store.home.root.rglob("*")) == before


def test_what_a_validation_has_loaded_is_loaded_again_from_other_data(lab, score):
    result = lab.run("branching:LoadsOnFirstUse", 3, data={"label": 1}, min_validation_period={"batches": 2})
    found = score(result.final, overrides=["data.label=5", "data.lable=5"])
    assert found["metrics"] == {"loss": 5, "best": 1, "first": 1}
    assert [note.endswith("Did you mean data.label?") for note in found["notes"]] == [True]
    longer = lab.resume(result, "searcher.max_length.batches=4", "data.label=3")
    assert longer.history("loss", "validation")[-1] == (4, 3)


def test_what_a_model_or_the_training_has_loaded_follows_the_settings_and_state_stays(lab, score):
    keys = {"data": {"label": 1}, "hparams": {"source": "a.pt", "decay": 2}, "perform_initial_validation": True}
    result = lab.run("branching:LoadsInItsModelAndItsTraining", 2, **keys)
    changes = ["data.label=5", "hyperparameters.source=other.pt", "hyperparameters.decay=3"]
    expected = {"loss": 5, "table": 5, "length": 8, "first": 1, "anchor": 2}
    assert score(result.final, overrides=changes)["metrics"] == expected
    longer = lab.resume(result, "searcher.max_length.batches=3", *changes)
    assert longer.trial["metrics"]["validation"][-1]["metrics"].items() >= expected.items()
    assert "loaded anew on first use" in longer.log


def test_what_is_loaded_follows_nested_and_listed_settings_and_those_that_a_helper_reads(lab, score):
    result = lab.run("branching:LoadsIndirectly", 2, data={"table": {"width": 1}, "files": ["a.pt"], "rows": 2})
    changes = ["data.table.width=5", "data.files=[other.pt]", "data.rows=7"]
    changes += ["data.eval.file=b.pt", "data.model.file=c.pt"]  # Neither is what `self.model.eval()` reads.
    anchor = result.history("anchor", "validation")[-1][1]
    assert score(result.final, overrides=changes)["metrics"] == {"loss": 5, "listed": 8, "helped": 7, "anchor": anchor}


def test_an_average_of_which_the_checkpoint_has_nothing_is_not_scored_as_it_was_built(lab, score):
    result = lab.run("branching:ValidatesItsAverage", 4)
    assert score(result.final)["metrics"]["loss"] > 0
    assert score(result.final, weights_only=True)["metrics"]["loss"] == 0


def test_any_other_checkpoint_takes_a_config_and_only_what_a_validation_needs(lab, score):
    result = lab.run("samples:Sample", 4)
    exporting.export(str(result.final), str(other := lab.folder / "other.pt"))
    torch.save(torch.load(other) | {"optimizer": torch.optim.SGD([torch.zeros(1)]).state_dict()}, other)
    with pytest.raises(InputError, match="needs a config to be scored with"):
        score(other)
    config = lab.code / "const.yaml"
    config.write_text(
        json.dumps(make_config("samples:Sample", 2, hparams={"width": {"type": "int", "minval": 1, "maxval": 9}}))
    )
    with pytest.raises(InputError, match=r"hyperparameters\.width is a range"):
        score(other, config)
    found = score(other, config, overrides=["hyperparameters.width=16"])
    assert (found["metrics"], found["trial_id"]) == (recorded(result.checkpoints[-1]), None)


@pytest.mark.parametrize(
    ("script", "variant", "noise", "split"),
    [
        ("script_transformers", "lora", 0, "training"),
        pytest.param("script_lightning", "plain", 0.01, "test", marks=slow),  # Its validation data is random.
    ],
)
def test_a_trainers_checkpoint_is_scored_by_its_script(scripts, score, script, variant, noise, split):
    result = scripts.run(script, variant, **ALL_KEPT)
    validated = [each for each in result.checkpoints if each["validation_metrics"]]
    for checkpoint in (validated[0], validated[-1]):
        assert score(checkpoint["path"])["metrics"]["eval_loss"] == pytest.approx(
            checkpoint["searcher_metric"], rel=noise, abs=0
        )
    assert score(result.final, split=split)["metrics"]["eval_loss"] != validated[-1]["searcher_metric"]


LOADS_ON_FIRST_USE = """
import lightning, sys, torch

class Model(lightning.LightningModule):
    labels = table = None

    def __init__(self, file):
        super().__init__()
        self.layer, self.file = torch.nn.Linear(1, 1), file

    def look_up(self):
        if self.table is None:
            self.table = [len(self.file)]
        return self.table[0]

    def training_step(self, batch):
        return self.layer(batch).sum() * self.look_up()

    def validation_step(self, batch):
        if self.labels is None:
            self.labels = [len(sys.argv[-1])]
        self.log_dict({"loss": float(self.labels[0]), "table": float(self.look_up())})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

loader = torch.utils.data.DataLoader(torch.ones(2, 1))
lightning.Trainer(max_epochs=1, enable_progress_bar=False).fit(Model(sys.argv[-1]), loader, loader)
"""


@slow
def test_what_a_lightning_module_has_loaded_follows_its_scripts_options(lab, warm_python, score):
    lab.write("loads.py", LOADS_ON_FIRST_USE)
    result = lab.run(f"{warm_python} loads.py --data a.pt", searcher={"max_length": None})
    found = score(result.final, overrides=[f"entrypoint={warm_python} loads.py --data other.pt"])
    assert (result.history("table", "validation"), found["metrics"]) == ([(2, 4)], {"loss": 8, "table": 8})


@slow
def test_a_plain_loop_is_refused(scripts, score):
    with pytest.raises(HarnessError, match="validates in code of its own"):
        score(scripts.run("script_loop", metric="loss").final)


def test_the_client_takes_a_checkpoint_as_an_object_or_a_uuid(lab):
    checkpoint = client.get_experiment(lab.run(batches=2).id).top_checkpoint()
    exports = [
        client.export_checkpoint(each, lab.folder / f"{index}.safetensors").read_bytes()
        for index, each in enumerate((checkpoint.path, checkpoint, checkpoint.uuid))
    ]
    assert exports == [exports[0]] * 3
    assert type(load_trial(checkpoint)).__name__ == lab.store.experiment(1).config.entrypoint.partition(":")[2]


def test_a_zipped_checkpoint_is_told_to_be_unpacked_and_not_to_be_damaged(lab):
    final = lab.run(batches=1).final
    archive = shutil.make_archive(str(lab.folder / "download"), "zip", final.parent, final.name)
    with pytest.raises(InputError, match=r"is a zip of other files\. If it holds a checkpoint, unpack it first"):
        client.export_checkpoint(archive, lab.folder / "weights.safetensors")
