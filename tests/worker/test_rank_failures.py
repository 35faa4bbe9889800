import psutil
import pytest

from tests.support.lab import wait_for
from tests.support.layouts import on, slow

TROUBLED = "rank_faults:Troubled"
CAUSES = {
    "raise": "Rank 1: RuntimeError: the first cause",
    "die": "Rank 1: It was killed by SIGKILL",
    "hang": "made no progress for 8 seconds",
    "freeze": "made no progress for 8 seconds",
}
CASES = [
    ("raise", False, "ddp"),
    ("die", True, "fsdp"),
    *(
        pytest.param(*case, marks=slow)
        for case in [
            ("raise", False, "fsdp"),
            ("raise", True, "zero"),
            ("die", False, "zero"),
            ("hang", False, "fsdp"),
            ("hang", True, "ddp"),
            ("freeze", False, "zero"),
            ("raise", False, "horovod"),
            ("die", False, "horovod"),
            ("die", True, "xla"),
        ]
    ),
]


def troubled(backend, **runtime):
    return on(3, backend, **runtime) | {"min_checkpoint_period": {"batches": 4}, "max_restarts": 1}


@pytest.mark.oldest_torch
@pytest.mark.parametrize(("trouble", "in_save", "backend"), CASES)
def test_a_rank_in_trouble_is_named_and_all_restart_from_the_last_checkpoint(lab, reference, trouble, in_save, backend):
    plan = {"rank": 1, "saved_by": 6, "trouble": trouble, "in_save": in_save}
    hangs = trouble in ("hang", "freeze")
    impatient = {"hang_timeout_seconds": 8} if hangs else {}  # not for all, since XLA may compile for longer
    result = lab.run(TROUBLED, data=plan, **troubled(backend, **impatient))
    assert result.trial["restarts"] == 1
    assert CAUSES[trouble] in result.log
    assert "Resuming at batch 4" in result.log
    assert "by peer" not in result.log
    assert result.log.count("Traceback") == (trouble == "raise")
    if hangs:
        assert all(f"Where rank {rank} hangs" in result.log for rank in range(3))
        where = "in meet_trouble" if trouble == "hang" else "in _train"  # one that is woken moves on a little
        assert any(line.startswith("[rank 1]") and where in line for line in result.log.splitlines())
    result.assert_equals(reference(TROUBLED, **troubled(backend)))
    assert not list(result.final.parent.glob("*.partial"))


@slow
def test_ranks_that_do_not_notice_a_failure_are_killed(lab):
    failed = lab.run("rank_faults:OutlastsAFailure", expect="ERROR", **on(2))
    assert failed.trial["message"].splitlines()[0] == "Rank 1: RuntimeError: the first cause"


def test_ranks_die_with_their_supervisor(lab):
    result = lab.run(TROUBLED, data={"rank": 1, "trouble": "orphan"}, expect="ERROR", **on(2))
    (pid,) = result.journal("pids", rank=1)
    assert wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_a_mistake_on_every_rank_is_shown_once_and_not_retried(lab):
    lab.write("broken.py", "import nothing_of_the_kind")
    failed = lab.run("broken:Trial", expect="ERROR", max_restarts=3, **on(2))
    assert failed.trial["message"] == "ModuleNotFoundError: No module named 'nothing_of_the_kind'"
    assert (failed.log.count("Traceback"), failed.trial["attempts"]) == (1, 1)


@pytest.mark.parametrize(("ranks", "saved"), [([0, 1], [2]), pytest.param([1], [], marks=slow)])
def test_invalid_hyperparameters_are_saved_only_if_every_rank_says_so(lab, ranks, saved):
    result = lab.run("rank_faults:Rejects", data={"ranks": ranks}, **on(2, "fsdp"))
    assert (result.trial["message"].endswith("too steep"), result.saved_at()) == (True, saved)


def test_one_rank_can_stop_the_trial(lab):
    assert lab.run("rank_faults:StopsOnOneRank", **on(2)).saved_at() == [4]
