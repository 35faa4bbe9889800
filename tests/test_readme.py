import re

import pytest

from tests.support.paths import ROOT

README = ROOT / "README.md"


@pytest.mark.parametrize(
    "words", [["const.yaml"], pytest.param(["--", "python", "train.py"], marks=pytest.mark.slow)], ids=" ".join
)
def test_the_readmes_examples_learn(harness, words):
    assert " ".join(["harness run", *words]) in README.read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", README.read_text(), re.DOTALL):
        (harness.code / name).write_text(text)
    harness.folder = harness.code
    harness("run", *words)
    assert harness.trial()["best_validation"]["value"] < 0.01
