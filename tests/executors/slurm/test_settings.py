"""What needs no running Slurm."""

import contextlib
import socket

import pytest

from harness.config.loading import config_from
from harness.config.problems import ConfigError
from harness.config.sections.slurm import sbatch_options
from harness.errors import InputError
from harness.executors.slurm.commands import counts_by_node
from harness.store import network_fs
from harness.store.home import Home
from harness.store.store import Store
from tests.support.lab import make_config


@pytest.mark.parametrize(
    ("entries", "options"),
    [
        (
            ["--mem=4G --exclusive", "-c 2", "-J", "x"],
            [("--mem", "4G"), ("--exclusive", None), ("-c", "2"), ("-J", "x")],
        ),
        (['--comment="a b"', "--comment=a b; c"], [("--comment", "a b"), ("--comment", "a b; c")]),
        (["--comment it's so", "-t5"], [("--comment", "it's so"), ("-t", "5")]),
    ],
)
def test_no_word_of_sbatch_args_stands_alone(entries, options):
    assert sbatch_options(entries) == options


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sbatch_args": ["script.sh"]}, "no option of sbatch's"),
        ({"sbatch_args": ["--mem=1G -N 2"]}, "-N is set by harness"),
        ({"time_limit": "2 hours"}, "such as 4:00:00"),
        ({"gpu_type": "a100:8"}, "sinfo"),
        ({"slots_per_node": 3}, "divides"),
    ],
)
def test_mistakes(settings, words):
    with pytest.raises(ConfigError, match=words):
        config_from(make_config(slurm=settings, resources={"slots_per_trial": 4}))


def test_counts():
    assert counts_by_node("2(x3),1,16(x2)") == [2, 2, 2, 1, 16, 16]


def test_without_slurm_nothing_is_created(harness):
    harness.environment["PATH"] = str(harness.folder)
    assert "there is no sbatch" in harness("run", harness.config(runtime={"executor": "slurm"}), expect=2)


def test_a_shared_home_leaves_the_write_ahead_log_once_it_can(tmp_path):
    def mode():
        with contextlib.closing(Store(Home.open(tmp_path))) as store:
            return store.execute("PRAGMA journal_mode").fetchone()[0]

    with contextlib.closing(Store(Home.open(tmp_path))) as busy:
        busy.experiments()
        network_fs.mark_as_shared(tmp_path)
        assert mode() == "wal"
    assert mode() == "delete"


def test_a_disk_whose_locks_are_local_is_kept_to_one_machine(tmp_path):
    (home := tmp_path / "my home").mkdir()

    def table(kind, options):
        return f"/dev/a / ext4 rw 0 0\nserver:/ {tmp_path}/my\\040home {kind} rw,{options} 0 0\n"

    assert network_fs.is_on_a_network(home, table("nfs4", "hard"))
    assert not network_fs.is_on_a_network(tmp_path, table("nfs4", "hard"))
    network_fs.check_locks(home, table("lustre", "localflock"))
    assert (home / "host").read_text() == socket.gethostname()
    (home / "host").write_text("login2")
    network_fs.check_locks(home, table("nfs", "local_lock=none"))
    with pytest.raises(InputError, match=r"mounted with nolock.*login2"):
        network_fs.check_locks(home, table("nfs", "nolock"))
