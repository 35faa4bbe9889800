"""An unchanged script for Lightning."""

import pytest
import torch

from tests.support.lab import resume_from
from tests.support.scripts import cases, ends_of

pytestmark = pytest.mark.slow
SCRIPT = "script_lightning"


@cases(
    (("persistent", "bf16", "max_steps", "bar"), [1, 3, 8], [5]),
    (("stream", "workers"), [2, 6], []),
    (("stops early",), [4], [1, 8]),
    (("manual", "two loaders"), [3, 6], []),
    (("mid-epoch", "reloads"), [4, 7], [2]),
    (("twice",), [10], [12]),
    (("averages",), [4, 5, 7, 10], []),
    (("finds a rate",), [8], []),
)
def test_it_resumes_exactly(scripts, variant, pauses, kills):
    scripts.check_exact(SCRIPT, *variant, pauses=pauses, kills=kills)


def test_it_resumes_exactly_under_its_own_launcher(scripts):
    scripts.check_exact(SCRIPT, "two ranks", pauses=[4], resources={"slots_per_trial": 2})


def test_it_records_metrics_and_saves_the_librarys_layout(scripts):
    result = scripts.run(SCRIPT, checkpoint_storage={"save_trial_latest": 9}, min_checkpoint_period={"epochs": 1})
    (end,) = ends_of(result)
    assert [step for step, _ in result.history("eval_loss", "validation")] == [3, 6, 9]
    assert result.history("eval_loss", "validation")[-1][1] == end["metrics"]["eval_loss"]
    assert result.history("loss_epoch")[-1] == (9, end["metrics"]["loss_epoch"])
    assert result.history("eval_loss", "test") == [(9, end["test"][0]["eval_loss"])]
    assert result.saved_at() == [3, 6, 9]
    assert torch.load(result.final / "last.ckpt", weights_only=False)["global_step"] == 9
    resumed = scripts.run(SCRIPT, start=resume_from(result.checkpoints[0]["path"]))
    assert ends_of(resumed)[0]["weights"] == end["weights"]


def test_a_longer_length_goes_on_from_the_end(scripts, lab):
    short = scripts.run(SCRIPT, searcher={"max_length": {"epochs": 1}})
    assert [end["steps"] for end in ends_of(short)] == [3]
    longer = lab.resume(short, "searcher.max_length.epochs=3")
    assert ends_of(longer)[1]["weights"] == ends_of(scripts.run(SCRIPT))[0]["weights"]


def test_weights_that_are_averaged_after_the_last_validation_do_not_take_its_metrics(scripts):
    result = scripts.run(SCRIPT, "averages", "no batch norm")
    assert result.history("eval_loss", "validation")[-1][0] == result.trial["latest_checkpoint"]["batches"]
    assert result.trial["latest_checkpoint"]["validation_metrics"] is None
    assert scripts.run(SCRIPT, "no batch norm").trial["latest_checkpoint"]["validation_metrics"] is not None
