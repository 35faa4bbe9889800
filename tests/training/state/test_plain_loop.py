"""Saving and restoring need a state map, and no trial class."""

import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.manifest import Progress
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.names import named_parameters
from harness.checkpoint.state.objects import ObjectState, SchedulerState
from harness.checkpoint.state.optimizers import OptimizerState
from harness.checkpoint.state.state_map import StateMap
from harness.config.experiment import ExperimentConfig
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.training.backends.single import SingleProcess
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.reporting.attempt import Attempt
from harness.training.state.restoring.restorer import Restorer
from harness.training.state.restoring.resume_point import find_resume_point
from harness.training.state.rng import GlobalRng, RngState
from harness.training.state.saving.saver import Saver
from tests.checkpoint.test_format import exactly
from tests.training.state.test_faults import flip

CONFIG = {"entrypoint": "python loop.py", "searcher": {"name": "single", "metric": "loss"}}


@pytest.fixture
def train(tmp_path):
    """Return a function that runs one attempt of a plain loop, with new objects, and saves every third batch."""
    (tmp_path / "code.zip").write_bytes(b"code")
    (tmp_path / "storage").mkdir()

    def train(name, until, checkpoints=(), seed=0, width=8):
        spec = AttemptSpec(
            experiment_id=1,
            trial_id=1,
            attempt=1,
            config=ExperimentConfig.model_validate(CONFIG),
            hparams={},
            seed=seed,
            threads=1,
            on_gpu=False,
            code=tmp_path,
            code_archive=tmp_path / "code.zip",
            storage=tmp_path / "storage",
            tensorboard=tmp_path,
            checkpoints=checkpoints,
            start=None,
        )
        (tmp_path / name).mkdir()
        attempt = Attempt(AttemptFolder(tmp_path / name), spec, rank=0, is_watched=False)
        backend = SingleProcess(torch.device("cpu"), ProcessGroups())

        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        data = torch.Generator().manual_seed(seed)
        parts = {
            "rng": RngState(GlobalRng()),
            "models/0": ModelWeights(model),
            "optimizers/0": OptimizerState(optimizer, functools.partial(named_parameters, [model], [optimizer])),
            "lr_schedulers/0": SchedulerState(scheduler),
            "objects/data": ObjectState(data, per_rank=True),
        }
        state = StateMap(parts, {"models/0": model, "optimizers/0": optimizer})

        first_batch, losses = 0, []
        if point := find_resume_point(spec, backend.process_groups, attempt.heartbeat.beat):
            position = point.position(aggregation_frequency=1, strides={})
            Restorer(state, spec, backend, point).restore(position)
            first_batch = position.count
        saver = Saver(state, attempt, backend)
        saver.begin(point)
        for batches in range(first_batch + 1, until + 1):
            loss = model(torch.randn(5, 4, generator=data)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses.append(loss.item())
            if batches % 3 == 0:
                saver.save(Progress(batches=batches, epochs=0), "period")
        saver.finish()
        announced = [spec.storage / event.uuid for event in reversed(attempt.folder.read_events(0)[0])]
        return losses, exactly([model.state_dict(), optimizer.state_dict(), scheduler.state_dict()]), announced

    return train


@pytest.mark.parametrize(("is_damaged", "resumes_at"), [(False, 6), (True, 3)])
def test_a_plain_loop_resumes_bit_for_bit_from_its_newest_intact_checkpoint(train, is_damaged, resumes_at):
    losses, final, _ = train("straight", until=10)
    *_, checkpoints = train("interrupted", until=8)
    assert len(checkpoints) == 2
    if is_damaged:
        flip(checkpoints[0] / "rank-0.safetensors")
    resumed_losses, resumed_final, _ = train("resumed", until=10, checkpoints=checkpoints, seed=1)
    assert resumed_losses == losses[resumes_at:]
    assert resumed_final == final


def test_a_checkpoint_that_does_not_fit_a_plain_loop_is_refused(train):
    *_, checkpoints = train("narrow", until=3)
    with pytest.raises(CheckpointError, match="a layer has another size"):
        train("wide", until=6, checkpoints=checkpoints, width=9)


def test_saving_and_restoring_import_nothing_of_a_trials_runtime():
    state = "harness.training.state"
    code = f"import sys, {state}.restoring.restorer, {state}.saving.saver; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {f"harness.training.{name}" for name in ("live_trial", "controller", "callbacks")} & set(imported)
