"""What the tests on a running Slurm share."""

from tests.support.lab import saved_state, wait_for
from tests.support.layouts import on

SCRIPT = "python3 det_core.py"
LAUNCHER = "python3 -m determined.launch.torch_distributed"
# Until its release, the trial takes so few batches that few are left to train after it.
CRAWLS = {"hold_at": 2, "crawl": 0.8}


def on_slurm(nodes=1, backend=None, runtime=None, **settings):
    keys = on(nodes, backend, executor="slurm", **runtime or {})
    return keys | {"slurm": {"slots_per_node": 1, **settings}}


def undisturbed(lab, batches, backend=None):
    return lab.run(batches=batches, **on(2, backend))


def assert_ends_like(harness, straight):
    trial = harness.trial()
    assert saved_state(trial["latest_checkpoint"]["path"]) == saved_state(straight.final)
    assert trial["metrics"] == straight.trial["metrics"]


def attempt(harness, number):
    return harness.home / f"experiments/1/trial-1/attempt-{number}"


def job_of(harness):
    return str(wait_for(lambda: harness.trial()["slurm_job"]))


def wait_until_training(harness, number):
    """Asks no command, which would start a scheduler."""
    progress = attempt(harness, number) / "progress"
    first = wait_for(lambda: progress.exists() and progress.read_text())
    wait_for(lambda: int(progress.read_text()) > int(first) + 1)


def kill_the_scheduler(harness):
    """Kill its keeper too, as a reboot of the login node would."""
    (scheduler,) = harness.processes("harness.scheduler")
    for process in (scheduler.parent(), scheduler):
        process.suspend()
    for process in (scheduler.parent(), scheduler):
        process.kill()


def preempt(slurm):
    slurm("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=sleep 1")


def restart_node(slurm, name):
    slurm.start(name)
    wait_for(lambda: "down" not in slurm("sinfo", "-h", "-o", "%t"))
