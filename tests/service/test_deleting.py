"""Nothing is recorded or reported as deleted while its files stay."""

import errno
import os
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.service import control, deleting
from harness.service.queries import checkpoints
from tests.scheduler.test_outages import stored_in, unmounted


@pytest.fixture
def stored(lab):
    return lab.run(batches=2, **stored_in(lab.folder / "disk"))


def refuse_to_unlink(monkeypatch):
    """Stand in for a folder's permissions, which root would not be held to."""
    unlink = os.unlink

    def refusing(path, **options):
        if str(path).endswith(".safetensors"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refusing)


def test_a_checkpoint_on_an_unmounted_disk_is_deleted_once_that_is_back(lab, stored):
    with unmounted(lab.folder / "disk"):
        with pytest.raises(HarnessError, match=f"Cannot delete {stored.final}: No such file"):
            control.set_retention(lab.store, stored.id, {"save_trial_best": 0, "save_trial_latest": 0})
        assert checkpoints.describe(lab.store, stored.final.name)["state"] == "DELETING"
    lab.until(lambda: checkpoints.describe(lab.store, stored.final.name)["state"] == "DELETED")
    assert not list(stored.final.parent.iterdir())


def test_a_deletion_that_is_refused_fails_and_can_be_repeated(lab, stored, monkeypatch):
    with monkeypatch.context() as patch:
        refuse_to_unlink(patch)
        with pytest.raises(HarnessError, match=f"Cannot delete {stored.final}: Permission denied"):
            deleting.delete_checkpoints(lab.store, [stored.final.name])
        with pytest.raises(HarnessError, match=r"Permission denied\. Make it writable"):
            deleting.delete_experiment(lab.store, stored.id)
    assert deleting.delete_checkpoints(lab.store, [stored.final.name]) == []
    assert not list(stored.final.parent.iterdir())
    assert deleting.delete_experiment(lab.store, stored.id) == []
    assert not list((lab.folder / "disk").iterdir())


def test_deleting_an_experiment_names_a_folder_that_is_not_there(lab, stored):
    with unmounted(lab.folder / "disk"):
        (note,) = deleting.delete_experiment(lab.store, stored.id)
    assert note.startswith(f"{stored.final.parents[1]} is not there, so nothing in it was deleted.")


def test_a_path_stands_for_a_uuid_but_a_copy_does_not_stand_for_its_original(harness):
    harness("run", harness.config(batches=2))
    path = Path(harness.trial()["latest_checkpoint"]["path"])
    harness("checkpoint", "download", f"{path}/", "-o", copy := harness.folder / path.name)
    assert "has no checkpoint at" in harness("checkpoint", "delete", copy, "--yes", expect=2)
    assert harness.json("checkpoint", "describe", path)["state"] == "COMPLETED"
    harness("checkpoint", "delete", path, "--yes")
    assert (path.exists(), copy.exists()) == (False, True)
