from harness.config.experiment import ExperimentConfig
from harness.policy.search.sampling import sample_hyperparameters
from harness.seeds import derive_seed
from tests.support.lab import make_config

SPACE = {
    "depth": {"type": "int", "minval": 1, "maxval": 3},
    "inner": {"lr": {"type": "log", "base": 10, "minval": -4, "maxval": -2}, "layers": [1, 2]},
    "dropout": {"type": "double", "minval": 0.1, "maxval": 0.2},
    "kind": {"type": "categorical", "vals": ["a", {"b": 1}]},
    "typed": {"type": "const", "val": {"type": "adam"}},
}


def sample(space, seed):
    return sample_hyperparameters(ExperimentConfig.model_validate(make_config(hparams=space)), seed)


def test_samples_cover_their_ranges():
    samples = [sample(SPACE, seed) for seed in range(100)]
    assert {s["depth"] for s in samples} == {1, 2, 3}
    assert {str(s["kind"]) for s in samples} == {"a", "{'b': 1}"}
    assert all(0.1 <= s["dropout"] <= 0.2 and 1e-4 <= s["inner"]["lr"] <= 1e-2 for s in samples)
    assert 30 < sum(s["inner"]["lr"] < 1e-3 for s in samples) < 70
    assert (samples[0]["typed"], samples[0]["inner"]["layers"]) == ({"type": "adam"}, [1, 2])


def test_a_sample_does_not_depend_on_the_other_keys():
    assert sample(SPACE, 5)["dropout"] == sample({"dropout": SPACE["dropout"]}, 5)["dropout"]


def test_derived_seeds_never_change():
    assert derive_seed(7, "order", 0) == 12446508456891270484
