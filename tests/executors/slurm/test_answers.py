"""Answers that need Slurm's accounting database, from stand-ins that print what its programs do."""

import os
from types import SimpleNamespace

import pytest

from harness.config.loading import config_from
from harness.errors import InputError
from harness.executors.slurm.commands import ListedJob, Slurm, SlurmRefused, on_its_own_cluster, will_pass
from harness.executors.slurm.executor import SlurmExecutor
from harness.executors.slurm.job.folder import JobFolder, JobRequest
from harness.executors.slurm.sbatch import Submitter
from harness.executors.slurm.waits import cause_of_wait
from harness.protocol.attempt_folder import AttemptFolder
from harness.records import Launch
from tests.support.lab import make_config, wait_for

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
CONFIG = config_from(make_config(runtime={"executor": "slurm"}))


def refusal(*lines):
    *reasons, last = lines
    return "".join(f"sbatch: error: {line}\n" for line in (*reasons, f"Batch job submission failed: {last}"))


@pytest.fixture
def programs(tmp_path):
    """Return a function that makes the programs from pieces of shell, and returns their variables."""

    def make(**bodies):
        for name, body in (dict.fromkeys(("sbatch", "sinfo", "squeue", "scancel", "scontrol"), "") | bodies).items():
            (tmp_path / name).write_text(
                f'#!/bin/sh\necho "{name} on $SLURM_CLUSTERS: $*" >>{tmp_path}/calls\n{body}\n'
            )
            (tmp_path / name).chmod(0o755)
        return {"PATH": f"{tmp_path}:{os.defpath}"}

    return make


def failing_with(text):
    return f"cat >&2 <<'END'\n{text}END\nexit 1"


@pytest.mark.parametrize(
    ("lines", "passes"),
    [
        (["QOSMaxWallDurationPerJobLimit", POLICY], False),
        (["QOSMinGRES", POLICY], False),
        (["Give an account, and try again.", "Invalid account or account/partition combination specified"], False),
        (["QOSMaxSubmitJobPerUserLimit", POLICY], True),
        (["AssocGrpSubmitJobsLimit", POLICY], True),
        (["MaxSubmitJobsPerAccount", POLICY], True),
        (["Resource temporarily unavailable"], True),
        (["Unable to contact slurm controller (connect failure)"], True),
    ],
)
def test_only_a_refusal_that_will_pass_is_tried_again(lines, passes):
    assert will_pass(refusal(*lines)) == passes


def test_a_lasting_refusal_fails_the_submission_with_slurms_reason(programs):
    def check(reason, **more):
        Submitter(Slurm(programs(sbatch=failing_with(refusal(reason, POLICY)), **more))).check(CONFIG)

    with pytest.raises(InputError, match=r"Slurm refuses this job: .*QOSMaxWallDurationPerJobLimit"):
        check("QOSMaxWallDurationPerJobLimit")
    check("AssocMaxSubmitJobLimit", squeue="echo a job whose end will make room")
    with pytest.raises(InputError, match="AssocMaxSubmitJobLimit"):
        check("AssocMaxSubmitJobLimit")


def test_all_programs_ask_the_one_cluster_that_is_named(programs, tmp_path):
    variables = programs()
    Slurm(variables | {"SBATCH_CLUSTERS": "west"}).jobs()
    assert (tmp_path / "calls").read_text().startswith("squeue on west:")
    assert len({Slurm(variables | {"SLURM_CLUSTERS": name}).cluster for name in ("", "east", "west")}) == 3
    for several in ({"SLURM_CLUSTERS": "east,west"}, {"SBATCH_CLUSTERS": "all"}):
        with pytest.raises(InputError, match="Name just one"):
            Submitter(Slurm(variables | several)).check(CONFIG)
    assert on_its_own_cluster({"SLURM_CLUSTERS": "east,west", "SLURMD_NODENAME": "n1"}) == {"SLURMD_NODENAME": "n1"}


def test_a_job_that_sbatch_sends_elsewhere_unasked_is_cancelled(programs, tmp_path):
    (job := JobFolder(tmp_path)).write_request(JobRequest("python", {}, None, []))

    def submit(answer, **more):
        variables = programs(sbatch=f"echo '{answer}'", scontrol="echo 'ClusterName             = east'")
        return Submitter(Slurm(variables | more)).submit(job, SimpleNamespace(config=CONFIG, task_id="1.1"))

    assert [submit("7"), submit("7;east"), submit("7;west", SBATCH_CLUSTERS="west")] == ["7"] * 3
    with pytest.raises(SlurmRefused, match="set SLURM_CLUSTERS=west"):
        submit("7;west")
    assert (tmp_path / "calls").read_text().endswith("scancel on : --clusters=west 7\n")


def test_each_job_of_a_search_gets_its_own_variables_and_slurm_is_asked_once(programs, tmp_path, monkeypatch):
    spec = SimpleNamespace(experiment_id=1, config=CONFIG, task_id="1.1")
    monkeypatch.setattr("harness.protocol.spec.AttemptSpec.read", lambda _: spec)
    launch = Launch("python", {}, [], 1, "slurm")
    variables = programs(sbatch=f'case "$*" in *--parsable*) echo "$PYTHONPATH" >>{tmp_path}/paths; echo 7;; esac')
    executor = SlurmExecutor(lambda _: launch)
    for trial in ("trial-1", "trial-2"):
        (attempt := AttemptFolder(tmp_path / trial / "attempt-1")).path.mkdir(parents=True)
        executor.start(attempt, spec, launch, variables | {"PYTHONPATH": f"{trial}/work/src"}, [])
        wait_for(lambda attempt=attempt: executor.is_alive(attempt) and JobFolder.of(attempt).read_id())
    executor.close()
    assert (tmp_path / "paths").read_text().split() == ["trial-1/work/src", "trial-2/work/src"]
    calls = (tmp_path / "calls").read_text()
    assert (calls.count("--test-only"), calls.count("sinfo on")) == (1, 1)


@pytest.mark.parametrize(("state", "is_alive"), [("REVOKED", True), ("CANCELLED", False)])
def test_a_job_that_another_cluster_of_the_federation_runs_is_alive(programs, tmp_path, monkeypatch, state, is_alive):
    monkeypatch.setattr("harness.protocol.spec.AttemptSpec.read", lambda _: SimpleNamespace(experiment_id=1))
    launch, attempt = Launch("python", {}, [], 1, "slurm"), AttemptFolder(tmp_path / "attempt-1")
    attempt.path.mkdir()
    executor = SlurmExecutor(lambda _: launch)
    executor.start(attempt, None, launch, programs(squeue=f"echo '7|{state}|N/A|1:00|2:00|None|'"), [])
    JobFolder.of(attempt).take("7")
    wait_for(lambda: not executor.is_alive(attempt) or executor.has_caught_up())
    assert (executor.is_alive(attempt), executor.waiting_for(attempt)) == (is_alive, None)
    executor.close()


@pytest.mark.parametrize(
    ("state", "reason", "cause"),
    [
        ("RUNNING", "None", None),
        ("PENDING", "Priority", "is PENDING, for this reason: Priority."),
        ("PENDING", "JobHeldUser", "is PENDING, for this reason: JobHeldUser. To release it: scontrol release 7"),
        ("REQUEUE_HOLD", "None", "is REQUEUE_HOLD. To release it: scontrol release 7"),
        ("YET_TO_BE_INVENTED", "None", "is YET_TO_BE_INVENTED."),
    ],
)
def test_a_job_that_does_not_run_has_a_cause(state, reason, cause):
    assert cause_of_wait("7", ListedJob(state, reason, False, 1, 1)) == (cause and f"Slurm job 7 {cause}")
