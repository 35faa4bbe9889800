"""Loads a trial from one of Determined's checkpoints, or from one of ours."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError, CheckpointNotFound
from harness.checkpoint.foreign.source import read_json
from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.restore.pairing import under_live_names
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.state_map import StateMap
from harness.integrations.load_trial import load_trial
from harness.integrations.standalone import standalone_config
from harness.training.backends.single import SingleProcess
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.inference.load_trial import build_trial, class_in, scratch_folder
from harness.training.live_trial import new_run
from trial_api import PyTorchTrial, PyTorchTrialContext


class CheckpointLoadContext(PyTorchTrialContext):
    """A context for building a trial that will not be trained."""

    def __init__(
        self,
        hparams: Mapping[str, Any] | None = None,
        exp_conf: Mapping[str, Any] | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        backend, folder = SingleProcess(torch.device(device), ProcessGroups()), scratch_folder()
        config, values = standalone_config({}), dict(hparams or {})
        run = new_run(config, values, backend, seed=0, trial_id=0, experiment_id=0, tensorboard=folder, initial_batch=0)
        run.config |= exp_conf or {}
        super().__init__(run)


def load_trial_from_checkpoint_path(
    path: str | os.PathLike[str],
    trial_class: type[PyTorchTrial] | None = None,
    trial_kwargs: Mapping[str, Any] | None = None,
    torch_load_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> PyTorchTrial:
    """Build the trial by running the code that the checkpoint holds, whoever wrote it, unless given `trial_class`.

    Of `torch.load`'s arguments, `map_location` chooses the device, and `weights_only=False` trusts pickles.
    """
    options, folder = {**kwargs, **(torch_load_kwargs or {})}, Path(path).expanduser().absolute()
    location, trusts = options.get("map_location"), options.get("weights_only") is False
    device = location if isinstance(location, str | torch.device) else "cpu"
    if not folder.exists():
        raise CheckpointNotFound(f"{folder} does not exist. Give a checkpoint's folder.")
    saved = open_checkpoint(folder, trusts)
    if saved.manifest is not None:
        return load_trial(
            folder, trial_class, device=device, trust_code=True, trust_pickle=trusts, trial_kwargs=trial_kwargs
        )
    metadata: dict[str, Any] = {}
    for file in (folder / "metadata.json", folder / "load_data.json"):
        if file.exists():
            metadata |= read_json(file)
    config = metadata.get("experiment_config") or {}
    with contextlib.ExitStack() as stack:
        if trial_class is None:
            name = metadata.get("trial_cls_spec") or config.get("entrypoint")
            if not (isinstance(name, str) and ":" in name and (folder / "code").is_dir()):
                raise CheckpointError(f"{folder} does not hold its trial's code and class name. Pass trial_class.")
            trial_class = class_in(folder / "code", _importable(name, folder / "code"), stack)
        trial, context = build_trial(
            trial_class, lambda: CheckpointLoadContext(metadata.get("hparams"), config, device), trial_kwargs or {}
        )
    state = StateMap({f"models/{index}": ModelWeights(model) for index, model in enumerate(context.models)}, {})
    saved.parts, saved.single_kinds = saved.of_kind("models"), saved.single_kinds & {"models"}
    loader = Loader(context.device, {}, trusts)
    state.match(under_live_names(saved, state, {}), loader, folder, is_same_trial=True).apply()
    return trial


def _importable(name: str, code: Path) -> str:
    """Return the name with `__main__`, which Determined records for a script, replaced by the script's module."""
    module, _, class_name = name.partition(":")
    if module != "__main__":
        return name
    definition = re.compile(rf"^class {re.escape(class_name)}\b", re.MULTILINE)
    files = [file for file in code.glob("*.py") if definition.search(file.read_text(errors="replace"))]
    if len(files) != 1:
        raise CheckpointError(f"{len(files)} of the scripts in {code} define {class_name}. Pass trial_class.")
    return f"{files[0].stem}:{class_name}"
