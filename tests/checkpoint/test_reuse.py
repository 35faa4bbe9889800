"""Tensors that do not change are not written again."""

import shutil
from pathlib import Path

import pytest

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.restore.opening import open_checkpoint
from tests.support.lab import saved_state
from tests.support.layouts import on
from tests.training.state.test_faults import EVERY_FOUR, KEEP_ALL, flip

TABLE_BYTES = 4 << 17


def folders(result):
    return [Path(checkpoint["path"]) for checkpoint in result.checkpoints]


def new_bytes(result):
    """Return the bytes that each checkpoint has added to the disk."""
    seen, added = set(), []
    for folder in folders(result):
        files = {file.stat().st_ino: file.stat().st_size for file in folder.glob("rank-*")}
        added.append(sum(size for inode, size in files.items() if inode not in seen))
        seen |= files.keys()
    return added


def assert_whole(folder):
    for tensor in open_checkpoint(folder).stored_tensors():
        tensor.read()  # which compares its checksum


@pytest.mark.parametrize("layout", [{}, pytest.param(on(2, "ddp"), marks=pytest.mark.slow)])
def test_later_saves_add_only_what_has_changed_and_each_stays_whole(lab, layout):
    _, paused = lab.check_exact("frozen:Frozen", 16, pause_at=[8], **EVERY_FOUR, **KEEP_ALL, **layout)
    first, *later = new_bytes(paused)
    assert len(later) == 3
    assert max(later) < 0.05 * first / 2  # which has the second copies too
    *earlier, last = folders(paused)
    copy = shutil.copytree(earlier[-1], lab.folder / "copy")
    for folder in earlier:
        shutil.rmtree(folder)
    assert_whole(copy)
    assert_whole(last)


@pytest.mark.oldest_torch
def test_a_write_through_data_is_saved(lab):
    result = lab.run("frozen:Frozen", 20, data={"writes_at": 9}, **EVERY_FOUR, **KEEP_ALL)
    assert [size // TABLE_BYTES for size in new_bytes(result)][:3] == [8, 0, 1]
    before, after = (saved_state(folder, "models/1/") for folder in folders(result)[1:3])
    assert [name for name in before if before[name] != after[name]] == ["models/1/1 tensor"]
    assert result.learned() == lab.run("frozen:Frozen", 20, data={"writes_at": 9}).learned()


def test_damage_to_a_shared_file_is_not_passed_on(lab):
    result = lab.run("frozen:Frozen", data={"damages_at": 5}, **EVERY_FOUR, **KEEP_ALL)
    first, second, third = folders(result)
    with pytest.raises(DamagedCheckpoint):
        assert_whole(first)
    assert_whole(second)
    assert_whole(third)
    assert [size // TABLE_BYTES for size in new_bytes(result)] == [8, 0, 1]


@pytest.mark.parametrize(("fails_at", "pause_at"), [(10, []), (18, [12]), (10, [4])])
def test_damage_to_the_newest_checkpoint_spares_the_one_before(lab, fails_at, pause_at):
    data = {"raise_at": fails_at, "pause_at": pause_at}
    stopped = lab.run("frozen:Frozen", 20, data=data, expect="ERROR", **EVERY_FOUR)
    shared = list(stopped.final.glob("*.unchanged-*.safetensors"))
    assert len(shared) == 4
    for file in shared:
        flip(file)
    resumed = lab.resume(stopped, "data.raise_at=null")
    assert f"Resuming at batch {fails_at - 6}" in resumed.log.partition("Falling back")[2]
    resumed.assert_equals(lab.run("frozen:Frozen", 20, **EVERY_FOUR))


@pytest.mark.oldest_torch
def test_a_tensor_subclass_is_left_out_of_it(lab):
    assert lab.run("frozen:HoldsASubclass", **EVERY_FOUR).saved_at() == [4, 8, 12]
