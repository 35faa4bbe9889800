"""`harness.load_trial`: a trained trial, outside any experiment."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from harness import determined_path
from harness.checkpoint.deferred import Loader
from harness.checkpoint.errors import CheckpointError, UntrustedPickle
from harness.checkpoint.manifest import CODE_FILE, Manifest
from harness.checkpoint.opening import open_checkpoint
from harness.checkpoint.saved import SavedState
from harness.checkpoint.state_map import StateMap
from harness.checkpoint.steps import locate
from harness.config.experiment import ExperimentConfig
from harness.runtime.backends.single import SingleProcess
from harness.runtime.failures import lacks_a_process_group
from harness.runtime.importing import importing_from
from harness.runtime.live_trial import import_trial_class, new_run
from harness.runtime.ranks.team import Team, start_group_of_one
from harness.runtime.rng import GlobalRng
from harness.runtime.trial_state import inference_parts, references_of
from trial_api import PyTorchTrial, PyTorchTrialContext


def load_trial(
    path: str | os.PathLike[str],
    trial_class: type[PyTorchTrial] | None = None,
    *,
    device: str | torch.device = "cpu",
    trust_pickle: bool = False,
    trial_kwargs: Mapping[str, Any] | None = None,
) -> PyTorchTrial:
    """The trial in the checkpoint folder `path`, with its models in eval mode and its `wrap_state` objects restored.

    This runs the code stored in the checkpoint, unless `trial_class` is given. `trial_kwargs` go to its `__init__`.
    State that only pickle could store is loaded only with `trust_pickle`.
    """
    saved = open_checkpoint(locate(Path(path).expanduser().absolute())[0])
    manifest, device = saved.manifest, torch.device(device)
    if manifest is None:
        raise CheckpointError(
            f"{saved.path} was saved by {saved.layout}, so it holds no trial of ours. "
            "`harness checkpoint export` gives its weights, and `harness run --warm-start` puts them in a trial."
        )
    config = ExperimentConfig.model_validate(manifest.trial.config)
    backend, scratch = SingleProcess(device, Team()), scratch_folder()

    def new_context() -> PyTorchTrialContext:
        run = new_run(
            config,
            manifest.hyperparameters,
            backend,
            seed=manifest.trial.seed,
            trial_id=manifest.trial.trial_id,
            experiment_id=manifest.trial.experiment_id,
            tensorboard=scratch / "tensorboard",
            initial_batch=manifest.progress.batches,
        )
        GlobalRng(device).seed(run.seed)  # so that what __init__ draws and does not save comes out as in training
        return PyTorchTrialContext(run)

    with contextlib.ExitStack() as stack:
        if trial_class is None:
            code = _unpack_code(saved.path, manifest, scratch / "code")
            trial_class = class_in(code, manifest.trial.trial_class or config.entry.trial_class or "", stack)
        stack.enter_context(GlobalRng(device).preserved())
        trial, context = built(trial_class, new_context, trial_kwargs or {})
        run = context._run
        state = StateMap(inference_parts(run, backend), references_of(trial, context, run))
        _restore(saved, state, Loader(device, state.references, trust_pickle))
    for model in (*run.models, *run.objects.values()):
        if isinstance(model, torch.nn.Module):
            model.eval()
    return trial


def scratch_folder() -> Path:
    scratch = Path(tempfile.mkdtemp(prefix="harness-trial-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


def class_in(code: Path, name: str, stack: contextlib.ExitStack) -> type[PyTorchTrial]:
    """The folder is the current one, and the first to import from, until `stack` is closed."""
    folder, _, entrypoint = name.rpartition("/")
    if entrypoint.startswith(":") or "<locals>" in entrypoint:
        raise CheckpointError(f"The trial's class {entrypoint} is in no file that can be imported. Pass trial_class.")
    stack.enter_context(importing_from(code / folder))
    stack.enter_context(contextlib.chdir(code))
    if determined_path.FOLDER not in sys.path:
        sys.path.insert(0, determined_path.FOLDER)
        stack.callback(sys.path.remove, determined_path.FOLDER)
    return import_trial_class(entrypoint)


def built(
    trial_class: Callable[..., PyTorchTrial], new_context: Callable[[], PyTorchTrialContext], kwargs: Mapping[str, Any]
) -> tuple[PyTorchTrial, PyTorchTrialContext]:
    try:
        return trial_class(context := new_context(), **kwargs), context
    except (ValueError, RuntimeError) as error:
        if not lacks_a_process_group(error):
            raise
    start_group_of_one((context := new_context()).device)  # it stays in the caller's process, so only when needed
    return trial_class(context, **kwargs), context


def _restore(saved: SavedState, state: StateMap, loader: Loader) -> None:
    parts = {}
    for name in (name for name in saved.parts if name in state.parts):
        try:
            parts[name] = state.parts[name].load(saved.parts[name], loader)
        except UntrustedPickle as error:
            if state.parts[name].required:
                raise
            warnings.warn(f"{name} was not restored. {error}", stacklevel=3)
    plan = state.match(parts, loader, saved.path, is_same_trial=True)
    plan.apply()
    plan.report.missing = [name for name in plan.report.missing if name not in saved.parts]
    for caveat in plan.report.caveats():
        warnings.warn(caveat, stacklevel=3)


def _unpack_code(checkpoint: Path, manifest: Manifest, folder: Path) -> Path:
    with zipfile.ZipFile(checkpoint / CODE_FILE) as archive:
        archive.extractall(folder)
    folder.mkdir(exist_ok=True)
    for original in (Path(manifest.trial.code_folder), Path.cwd()):
        _link_the_rest(original, folder)
    return folder


def _link_the_rest(original: Path, folder: Path) -> None:
    """Files too large for the archive are looked for where the trial ran, and then where the caller is."""
    with contextlib.suppress(OSError):
        for entry in original.iterdir():
            here = folder / entry.name
            if here.is_dir():
                _link_the_rest(entry, here)
            elif entry.exists() and not here.exists() and entry.suffix != ".py" and entry.name != "__pycache__":
                here.symlink_to(entry)
