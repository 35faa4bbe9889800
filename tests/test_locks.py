import contextlib
import fcntl
import os
import subprocess

import pytest

from harness.system.locks import holding, is_held, try_lock, unlock
from tests.support.lab import wait_for
from tests.support.mount_table import fake_mounts


@pytest.fixture(params=["ext4", "gpfs"])
def file(request, tmp_path, monkeypatch):
    fake_mounts(monkeypatch, {tmp_path: (request.param, "rw")})
    return tmp_path / "a.lock"


def test_a_lock_is_inherited_and_ends_with_its_last_descriptor(file):
    lock = try_lock(file)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock]):
        os.close(lock)
        assert is_held(file)
        assert is_held(file), "closing another descriptor of the file has ended the lock"
    assert not is_held(file)


def test_a_lock_is_released_while_a_copy_of_its_descriptor_is_open(file):
    lock = try_lock(file)
    unlock(file, lock)
    assert not is_held(file)
    os.close(lock)


def test_a_shared_lock_lasts_until_its_last_holder_leaves(file):
    with holding(file, shared=True):
        with holding(file, shared=True):
            assert try_lock(file) is None
        assert is_held(file)
    assert not is_held(file)


def test_the_plain_flock_of_an_earlier_release_excludes_ours_and_is_excluded(file):
    with file.open("w") as earlier:
        with holding(file), pytest.raises(BlockingIOError):
            fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert try_lock(file) is None


@pytest.mark.slow
def test_on_gpfs_a_lock_reaches_the_other_machine(shared_disk, monkeypatch):
    one, other = (shared_disk.mount(name, locks="fcntl") / "a.lock" for name in ("one", "other"))
    fake_mounts(monkeypatch, {one.parent: ("gpfs", "rw"), other.parent: ("gpfs", "rw")})
    assert not is_held(other)  # It now remembers that the file is missing.
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, try_lock(one))
        assert is_held(other)
        fcntl.flock(stack.enter_context(other.open("w")), fcntl.LOCK_EX)  # flock alone would have let it in
    wait_for(lambda: not is_held(other))
    with holding(one, shared=True), holding(other, shared=True):
        assert is_held(one)
