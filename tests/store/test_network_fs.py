import contextlib
import socket
from types import SimpleNamespace

import psutil
import pytest

from harness.errors import InputError
from harness.store import network_fs
from harness.store.home import Home
from harness.store.store import Store


def test_a_shared_home_leaves_the_write_ahead_log_once_it_can(tmp_path):
    def mode():
        with contextlib.closing(Store(Home.open(tmp_path))) as store:
            return store.execute("PRAGMA journal_mode").fetchone()[0]

    with contextlib.closing(Store(Home.open(tmp_path))) as busy:
        busy.experiments()
        network_fs.mark_as_shared(tmp_path)
        assert mode() == "wal"
    assert mode() == "delete"


def test_a_disk_whose_locks_are_local_is_kept_to_one_machine(tmp_path, monkeypatch):
    (home := tmp_path / "my home").mkdir()

    def mount(kind, options):
        root = SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw")
        share = SimpleNamespace(mountpoint=str(home), fstype=kind, opts=f"rw,{options}")
        monkeypatch.setattr(psutil, "disk_partitions", lambda **_: [root, share])

    mount("nfs4", "hard")
    assert network_fs.is_on_a_network(home)
    assert not network_fs.is_on_a_network(tmp_path)
    mount("lustre", "localflock")
    network_fs.check_locks(home)
    assert (home / "host").read_text() == socket.gethostname()
    (home / "host").write_text("login2")
    mount("nfs", "local_lock=none")
    network_fs.check_locks(home)
    mount("nfs", "nolock")
    with pytest.raises(InputError, match=r"mounted with nolock.*login2"):
        network_fs.check_locks(home)
