"""`harness trial replay`. Each replay imports torch anew, so most of these are slow."""

import os
import pty
import subprocess

import pytest

from harness.errors import InputError
from harness.service import control
from harness.service.replay.plan import plan_replay
from harness.service.submit.new_version import NewCode
from tests.service.test_new_code import MENDED, TYPO
from tests.support.layouts import on, slow

KEYS = {"min_checkpoint_period": {"batches": 4}, "checkpoint_storage": {"save_trial_latest": 9}}
REPRODUCES = "reproduces what was recorded"


@pytest.fixture
def replay(harness, lab):
    harness.home = lab.store.home.root  # The fixture ends the processes of this home.
    harness.environment["HARNESS_HOME"] = str(harness.home)

    def run(*arguments, typed="", expect=0):
        process = harness.start("trial", "replay", *arguments, stdin=subprocess.PIPE)
        output = process.communicate(typed)[0]
        assert process.returncode == expect, output
        return output

    harness("queue")  # The first command notes where the home is.
    return run


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_where_a_replay_begins_and_ends(lab):
    lab.run(**KEYS)
    lab.run(data={"raise_at": 10}, expect="ERROR", **KEYS)

    def span(*arguments):
        plan = plan_replay(lab.store, *arguments, None)
        return plan.checkpoint and plan.checkpoint.batches, plan.until, plan.debug_at, plan.failure is not None

    assert [span(1, batch, False) for batch in (None, 4, 5)] == [
        (8, 12, None, False),
        (None, 4, None, False),
        (4, 5, None, False),
    ]
    assert [span(1, batch, True) for batch in (0, 4)] == [(None, 1, 0, False), (4, 5, 4, False)]
    assert [span(2, None, True), span(2, 9, False), span(2, 9, True)] == [
        (8, 10, None, True),
        (8, 9, None, False),
        (8, 10, 9, True),
    ]
    for arguments, fix in (((1, 13, False), "1 to 12"), ((1, 12, True), "0 to 11"), ((2, 10, False), "1 to 9")):
        with pytest.raises(InputError, match=f"Give one from {fix}"):
            span(*arguments)
    with pytest.raises(InputError, match="--rank is 1"):
        plan_replay(lab.store, 1, None, False, 1)
    with pytest.raises(InputError, match="is a command"):
        span(lab.run("true").trial["id"], None, False)
    with pytest.raises(InputError, match="has not begun"):
        span(lab.submit(), None, False)


def test_any_batch_can_be_examined_and_nothing_changes(lab, replay):
    result = lab.run(**KEYS)
    before = files_in(lab.store.home.experiments), lab.store.stamp()
    output = replay(1, "--to-batch", 7, "--pdb", typed="p batch_idx, batch[2].tolist(), batch[0][:, 1].tolist()\nc\n")
    assert f"(Pdb) {tuple(result.journal('batch')[7])}" in output
    assert f"{REPRODUCES}: 1 report of metrics, and the weights and the optimizer's state at batch 8" in output
    assert (files_in(lab.store.home.experiments), lab.store.stamp()) == before
    assert not list(lab.store.home.root.glob("replay-*"))


@slow
def test_a_trial_that_does_not_repeat_is_found_out(lab, replay):
    lab.run("unattended:ReadsTheClock", **KEYS)
    output = replay(1, expect=1)
    assert "The first report to differ is training at batch 12: loss was" in output
    assert "The checkpoint at batch 12 differs in models/0/" in output


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_debugger_stops_at_the_exception(lab, replay, ranks):
    lab.run(data={"raise_at": 10, "rank": ranks - 1}, expect="ERROR", **on(ranks), **KEYS)
    output = replay(1, "--pdb", typed="p batches * 100 + rank()\nc\n")
    assert (f"(Pdb) {1000 + ranks - 1}" in output, f"{REPRODUCES}: the failure" in output) == (True, True)


@slow
def test_a_failure_that_does_not_come_back(lab, replay):
    lab.run("unattended:SavesAtOnce", data={"kill_at": [10]}, expect="ERROR", **KEYS)
    assert "failure has not come back: The worker was killed" in replay(1, expect=1)


@slow
def test_a_divergence_and_a_skip(lab, replay):
    keys = {"hparams": {"nan_at": [1, 6]}, "runtime": {"max_skipped_steps": 1}, **KEYS}
    keys["optimizations"] = {"aggregation_frequency": 2}
    lab.run("unattended:Diverges", expect="ERROR", **keys)
    assert "state at batch 4, bit for bit" in replay(1, "--to-batch", 4)
    output = replay(1, "--pdb", typed="p batch_idx\nc\n")
    assert ("(Pdb) 6" in output, f"{REPRODUCES}: the failure" in output) == (True, True)


@slow
def test_breakpoint_works_on_a_terminal(lab, harness, replay):
    assert "harness trial replay 1 --pdb" in lab.run("unattended:Breaks", expect="ERROR").trial["message"]
    ours, theirs = pty.openpty()
    process = harness.start("trial", "replay", 1, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    with os.fdopen(ours, "r+b", buffering=0) as terminal:
        for awaited, typed in ((b"(Pdb) ", b"p batches * 111\n"), (b"777", b"q\n"), (b"where you stopped", b"")):
            shown = b""
            while awaited not in shown:
                shown += terminal.read(4096)
            terminal.write(typed)
        assert process.wait() == 0


@slow
def test_a_reader_that_has_stalled_does_not_hold_up_a_signal(lab, harness, replay):
    lab.run("unattended:Floods")
    process = harness.start("trial", "replay", 1)
    process.stdout.read(100_000)
    process.terminate()
    assert process.wait(60) == 130
    assert not list(lab.store.home.root.glob("replay-*"))


@slow
def test_each_stretch_has_the_code_and_the_hyperparameters_that_it_had(lab, replay):
    lab.write("mine.py", TYPO)
    lab.run("mine:Mine", 6, expect="ERROR", checkpoint_storage={"save_trial_best": 0})
    lab.write("mine.py", MENDED)
    control.continue_(lab.store, 1, [], code=NewCode(lab.code))
    mended = lab.finish(1)
    assert "3 reports of metrics, and the weights" in replay(1)
    lab.resume(mended, "searcher.max_length.batches=12", "hyperparameters.global_batch_size=2")
    output = replay(1)
    assert "from its start to batch 12" in output
    assert "state at batch 12, bit for bit" in output


@slow
def test_a_scripts_trainer_stops_before_what_follows_fit(lab, replay):
    fits = "with harness.init() as context:\n    harness.Trainer(Noisy(context), context).fit()\nprint('published')"
    lab.write("fits.py", f"import harness, os\nfrom noisy import Noisy\nprint(os.environ['TOKEN'])\n{fits}")
    lab.run("python fits.py", environment={"environment_variables": ["TOKEN=hushhush"]}, **KEYS)
    output = replay(1)
    assert ("state at batch 12" in output, "published" in output, "hushhush" in output) == (True, False, False)
