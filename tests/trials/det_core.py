"""A loop of its own on the Core API. It adds `step` to x, and meets the faults that `data` lists once each."""

import os
import signal
import sys
import time
from pathlib import Path

import determined as det


def meets(fault, steps):
    mark = Path(f"met-{fault}-{steps}")
    is_due = core.distributed.rank == 0 and steps in info.user_data.get(fault, ()) and not mark.exists()
    return is_due and mark.touch() is None


def save():
    with core.checkpoint.store_path({"steps_completed": steps}, shard=core.distributed.size > 1) as (path, _):
        (path / f"state-{core.distributed.rank}").write_text(f"{x} {steps} {info.trial.trial_id}")


def stop():
    if steps % 4 and not info.user_data.get("never_saves"):
        save()
    if info.user_data.get("stops_by_raising"):
        raise RuntimeError("preempted")
    return False


def train(until):
    """Returns whether to go on."""
    global x, steps
    while steps < until:
        steps += 1
        x += sum(core.distributed.allgather(info.trial.hparams.get("step", 1)))
        if meets("die_at", steps):
            os.kill(os.getpid(), signal.SIGKILL)
        if meets("pause_at", steps):
            os.killpg(0, signal.SIGTERM)
        while steps == info.user_data.get("hold_at") and not Path("../../released").exists():
            Path("../../held").touch()
            time.sleep(0.02)
        if core.distributed.rank == 0:
            core.train.report_training_metrics(steps, {"x": x})
            core.train.report_progress(steps / length)
        if steps % 4 == 0 and not info.user_data.get("never_saves"):
            save()
        if core.distributed.rank == 0 and steps % 2 == 0 and "operations" not in sys.argv:
            core.train.report_validation_metrics(steps, {"loss": x})
        if core.preempt.should_preempt():
            return stop()
    return True


info, x, steps, length = det.get_cluster_info(), 0, 0, 16
is_launched = "RANK" in os.environ
with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed() if is_launched else None) as core:
    if info.trial.hparams.get("step") == 0:
        raise det.InvalidHP("it would stand still")
    if info.latest_checkpoint is not None:
        with core.checkpoint.restore_path(info.latest_checkpoint) as path:
            x, steps, trial_id = map(int, (path / f"state-{core.distributed.rank}").read_text().split())
        steps = steps if trial_id == info.trial.trial_id else 0
    if "operations" in sys.argv:
        for operation in core.searcher.operations():
            if not train(operation.length):
                break
            operation.report_completed(x)
        if steps % 4:
            save()
    elif train(length) and core.distributed.rank == 0:
        core.train.report_metrics("test", steps, {"best": core.train.get_experiment_best_validation()})
assert "torch" not in sys.modules
