"""What needs no running Slurm."""

import pytest

from harness.config.loading import config_from
from harness.config.problems import ConfigError
from harness.config.sections.slurm import sbatch_options
from harness.executors.slurm.commands import counts_by_node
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
