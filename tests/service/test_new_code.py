"""`experiment continue --code`."""

import tarfile
import zipfile

import pytest

from harness import load_trial
from harness.errors import InputError
from harness.service import control, downloads
from harness.service.connection import checked_store
from harness.service.submit.new_version import NewCode
from tests.support.lab import Result

TYPO = "from noisy import Noisy\nclass Mine(Noisy):\n    def evaluate_batch(self, batch):\n        return self.modle\n"
MENDED = "from noisy import Noisy\nclass Mine(Noisy):\n    is_mended = True\n"
KEYS = {"min_checkpoint_period": {"batches": 8}, "checkpoint_storage": {"save_trial_latest": 9}}


def source_in(checkpoint):
    return zipfile.Path(f"{checkpoint['path']}/code.zip", "mine.py").read_text()


def continued(lab, *overrides, folder=None, expect="COMPLETED"):
    control.continue_(lab.store, 1, overrides, code=NewCode(folder or lab.code))
    return lab.finish(1, expect)


def test_mended_code_goes_on_from_the_failure_as_a_new_version(lab):
    lab.write("mine.py", TYPO)
    lab.run("mine:Mine", expect="ERROR", **KEYS)
    lab.write("mine.py", MENDED)
    result = continued(lab)
    assert (result.trial["code_version"], len(result.journal("batch"))) == (2, 12)
    assert list(map(source_in, result.checkpoints)) == [TYPO, TYPO, MENDED]
    assert [hasattr(load_trial(each["path"]), "is_mended") for each in result.checkpoints] == [False, False, True]
    with tarfile.open(downloads.pack_code(lab.store, 1, lab.folder)[0]) as packed:
        assert packed.extractfile("mine.py").read().decode() == MENDED
    result.assert_equals(lab.run("mine:Mine", **KEYS))

    assert continued(lab, "searcher.max_length.batches=13").trial["code_version"] == 2
    lab.store.close()
    lab.store.home.database.unlink()
    lab.store = checked_store()
    assert (lab.store.experiment(1).code_version, Result(lab, 1).trial["code_version"]) == (2, 2)


def test_what_the_trial_wrote_stays_unless_that_file_was_edited(lab):
    for name in ("kept", "edited", "removed"):
        lab.write(name, "old")
    lab.write("run.sh", "echo trials > kept; echo trials > edited; echo trials > output; exit 1")
    lab.run("sh run.sh", expect="ERROR")
    (lab.code / "removed").unlink()
    for name in ("edited", "output", "added"):
        lab.write(name, "users\n")
    lab.write("run.sh", "grep . kept edited output added removed; true")
    lines = continued(lab).log.splitlines()[-5:]
    assert lines[:4] == ["kept:trials", "edited:users", "output:trials", "added:users"]
    assert "removed: No such file" in lines[4]


def test_a_refusal_leaves_the_code_as_it_was(lab):
    lab.run(batches=2)
    (lab.folder / "other").mkdir()
    lab.write("added.py", "")
    for folder, fault in (("absent", "is not a folder"), ("other", "such as noisy.py"), ("code", "needs more than 2")):
        with pytest.raises(InputError, match=fault):
            continued(lab, folder=lab.folder / folder)
    assert lab.store.experiment(1).code_version == 1
    assert not [*lab.store.home.experiments.glob("*/version-*"), *lab.store.home.experiments.glob("incoming")]


@pytest.mark.slow
def test_the_failure_and_the_next_run_give_the_command(harness):
    (harness.code / "mine.py").write_text(TYPO)
    config, command = harness.config("mine:Mine"), f"harness experiment continue 1 --code {harness.code}"
    assert command in harness("run", config, expect=1)
    (harness.code / "mine.py").write_text(MENDED)
    assert f"To resume it with your edits: {command}" in harness("run", config)
    assert "version 2" in harness(*command.split()[1:], "-f")
    harness("checkpoint", "diff", *(harness.trial(number)["latest_checkpoint"]["path"] for number in (1, 2)))
    harness("experiment", "delete", 2, "--yes")
    assert "already run as experiment 1" in harness("run", config)
