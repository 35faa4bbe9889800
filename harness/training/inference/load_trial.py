"""Builds a checkpoint's trial for inference, and restores its models."""

import atexit
import contextlib
import importlib.util
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from harness import determined_path
from harness.checkpoint.errors import CheckpointError, UntrustedAttribute, UntrustedPickle
from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.format.manifest import CODE_FILE
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.state.state_map import StateMap
from harness.checkpoint.state.validated_weights import as_validated
from harness.config.experiment import ExperimentConfig
from harness.config.secrets import Secrets
from harness.training.attributes.part import ATTRIBUTES, track
from harness.training.attributes.tracker import AttributeTracker, Changes
from harness.training.backends.single import SingleProcess
from harness.training.distributed.process_groups import ProcessGroups, start_group_of_one
from harness.training.inference.checkpoint_code import importing_from
from harness.training.live_trial import import_trial_class, new_run
from harness.training.reporting.failures import lacks_a_process_group
from harness.training.state.rng import GlobalRng
from harness.training.state.trial_state import inference_parts, references_of
from trial_api import PyTorchTrial, PyTorchTrialContext
from trial_api._runtime import has_modes, with_inner_optimizers


def restore_trial(
    saved: SavedState,
    trial_class: type[PyTorchTrial] | None,
    device: torch.device,
    own_folders: Sequence[Path],
    trust_pickle: bool,
    trial_kwargs: Mapping[str, Any],
) -> PyTorchTrial:
    """Build and restore the trial. Without `trial_class`, this runs the checkpoint's code.

    `own_folders` have the files that the checkpoint's archive of code lacks.
    """
    manifest = saved.manifest
    assert manifest is not None
    config = ExperimentConfig.model_validate(manifest.trial.config)
    backend, scratch = SingleProcess(device, ProcessGroups()), scratch_folder()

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
            code = _unpack_code(saved.path, own_folders, scratch / "code")
            trial_class = class_in(code, manifest.trial.trial_class or config.entry.trial_class or "", stack)
        stack.enter_context(GlobalRng(device).preserved())
        trial, context = build_trial(trial_class, new_context, trial_kwargs)
        run = context._run
        state = StateMap(inference_parts(run, backend), references_of(trial, context, run))
        for optimizer in filter(has_modes, with_inner_optimizers(*run.optimizers)):
            cast(Any, optimizer).eval()  # now, so that the trial's own call leaves the restored weights as they are
        saved.parts = as_validated(saved.parts)
        loader = Loader(device, state.references, trust_pickle)
        tracker = track(trial, run, {}, {}, Secrets([]), hashes_large_values=False)
        tracker.is_trusted = trust_pickle
        _restore(saved, state, loader)
        _restore_attributes(saved.parts.get(ATTRIBUTES, {}).get("changes", {}), tracker, loader)
    for model in (*run.models, *run.objects.values()):
        if isinstance(model, torch.nn.Module):
            model.eval()
    return trial


def scratch_folder() -> Path:
    scratch = Path(tempfile.mkdtemp(prefix="harness-trial-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


def class_in(code: Path, name: str, stack: contextlib.ExitStack) -> type[PyTorchTrial]:
    """Import a trial class from `code`, which is the current folder and first on the path until `stack` is closed."""
    folder, _, entrypoint = name.rpartition("/")
    is_outside = Path(folder).is_absolute() or ".." in Path(folder).parts
    module, _, qualified = entrypoint.partition(":")
    not_there = CheckpointError(
        f"The checkpoint lacks the code of {qualified}, as when that was defined in a notebook or inside a function. "
        f"Define the class, and pass it: harness.load_trial(path, trial_class={qualified.rpartition('.')[2]})"
    )
    if not module or "<locals>" in qualified or is_outside:
        raise not_there
    stack.enter_context(importing_from(code / folder))
    stack.enter_context(contextlib.chdir(code))
    if determined_path.FOLDER not in sys.path:
        sys.path.insert(0, determined_path.FOLDER)
        stack.callback(sys.path.remove, determined_path.FOLDER)
    package = module.partition(".")[0]  # Release 0.1.0 named a notebook's module after its folder.
    if not package or (package not in sys.modules and importlib.util.find_spec(package) is None):
        raise not_there
    return import_trial_class(entrypoint)


def build_trial(
    trial_class: Callable[..., PyTorchTrial], new_context: Callable[[], PyTorchTrialContext], kwargs: Mapping[str, Any]
) -> tuple[PyTorchTrial, PyTorchTrialContext]:
    context = new_context()
    try:
        return trial_class(context, **kwargs), context
    except (ValueError, RuntimeError) as error:
        if not lacks_a_process_group(error):
            raise
    context = new_context()
    start_group_of_one(context.device)  # it stays in the caller's process, so it is started only when needed
    return trial_class(context, **kwargs), context


def _restore(saved: SavedState, state: StateMap, loader: Loader) -> None:
    parts = {}
    for name in [name for name in saved.parts if name in state.parts]:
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


def _restore_attributes(changes: Changes, tracker: AttributeTracker, loader: Loader) -> None:
    """Restore what suits the trial as `__init__` has left it. Its loaders, callbacks and hooks have not run."""
    for root in filter(lambda root: root.startswith(("trial", "models/", "objects/")), changes):
        try:
            loaded = {root: loader.load(changes[root], keep_tensors_stored=True)}
            tracker.load_state_dicts(loaded)
            tracker.restore(loaded, [root])
        except (UntrustedPickle, UntrustedAttribute) as error:
            warnings.warn(f"Some attributes of {root} were not restored. {error}", stacklevel=3)
            plain = {key: each for key, each in changes[root].items() if key not in ("pickle", "state_dicts")}
            tracker.restore({root: loader.load(plain, keep_tensors_stored=True)}, [root], skips_untrusted=True)


def _unpack_code(checkpoint: Path, own_folders: Sequence[Path], folder: Path) -> Path:
    with zipfile.ZipFile(checkpoint / CODE_FILE) as archive:
        archive.extractall(folder)
    folder.mkdir(exist_ok=True)
    # Files that the archive leaves out are looked for where the trial ran, and then where the caller is.
    for original in own_folders:
        _link_missing_files(original, folder, with_sources=True)
    _link_missing_files(Path.cwd(), folder, with_sources=False)
    return folder


def _link_missing_files(original: Path, folder: Path, with_sources: bool) -> None:
    with contextlib.suppress(OSError):
        for entry in original.iterdir():
            here = folder / entry.name
            is_wanted = entry.name != "__pycache__" and (with_sources or entry.suffix != ".py")
            if here.is_dir():
                _link_missing_files(entry, here, with_sources)
            elif is_wanted and entry.exists() and not here.exists():
                here.symlink_to(entry)
