import json
import subprocess
import sys

import jsonschema

from harness.config.diagnostics import _all_keys
from harness.config.experiment import ExperimentConfig
from harness.config.yaml.reader import read_yaml
from tests.support.paths import ROOT


def published(name):
    return json.loads((ROOT / "schemas" / name).read_text())


def test_the_published_schemas_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "schemas/generate.py", tmp_path], check=True)
    for name in ("experiment.schema.json", "manifest.schema.json"):
        assert published(name) == json.loads((tmp_path / name).read_text()), "run `make schemas`"


def test_an_editor_accepts_the_example_and_flags_mistakes():
    validator = jsonschema.Draft202012Validator(published("experiment.schema.json"))
    example = read_yaml((ROOT / "examples/digits/const.yaml").read_text(), "").value
    ranged = {"inner": {"lr": {"type": "log", "base": 10, "minval": -4, "maxval": -1}}}
    assert validator.is_valid(example)
    assert validator.is_valid(example | {"hyperparameters": ranged})
    for mistake in ({"max_restart": 1}, {"max_restarts": -1}, {"hyperparameters": {"lr": {"type": "log"}}}):
        assert not validator.is_valid(example | mistake)


def test_the_reference_names_every_key():
    reference = (ROOT / "docs/reference/config.md").read_text()
    assert [key for key in _all_keys(ExperimentConfig) if f"{key[-1]}`" not in reference] == []
