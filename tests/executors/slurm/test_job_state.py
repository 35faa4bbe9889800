"""What a job decides about its trial's checkpoints while no scheduler runs."""

from harness.executors.slurm.job.folder import JOB, JobFolder
from harness.executors.slurm.job.state import JobState
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, EventWriter, MetricsReported
from harness.protocol.spec import AttemptSpec


def test_a_checkpoint_that_is_validated_after_its_save_can_be_the_best(lab):
    lab.run(batches=1)
    spec = AttemptSpec.read(lab.store.home.attempt(1, 1, 1).spec)
    (job := JobFolder(lab.folder / "attempt-1" / JOB)).path.mkdir(parents=True)
    attempt = AttemptFolder(job.path.parent)
    spec.model_copy(update={"storage": (storage := lab.folder / "checkpoints")}).write(attempt.spec)
    events = EventWriter(attempt.events)
    for batches in range(1, 6):
        (storage / f"at-{batches}").mkdir(parents=True)
        events.emit(CheckpointSaved(uuid=f"at-{batches}", batches=batches, size=1, reason="period"))
        events.emit(MetricsReported(batches, "validation", batches, {"loss": abs(batches - 2)}))
    state = JobState(job)
    state.catch_up()
    state.prune()
    assert sorted(each.name for each in storage.iterdir()) == ["at-2", "at-4", "at-5"]
