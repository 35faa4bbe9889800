import re

from tests.support.paths import ROOT

README = ROOT / "README.md"


def test_the_readmes_trial_learns(harness):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", README.read_text(), re.DOTALL):
        (harness.code / name).write_text(text)
    harness("run", harness.code / "const.yaml")
    assert harness.trial()["best_validation"]["value"] < 0.01
