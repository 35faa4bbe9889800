"""`harness.load_trial`: a trained trial, outside any experiment."""

import atexit
import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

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
from harness.runtime.live_trial import import_trial_class, new_run
from harness.runtime.ranks.team import Team, start_group_of_one
from harness.runtime.rng import GlobalRng
from harness.runtime.trial_state import inference_parts, references_of
from trial_api import PyTorchTrial, PyTorchTrialContext
from trial_api._run import Run


def load_trial(
    path: str | os.PathLike[str],
    trial_class: type[PyTorchTrial] | None = None,
    *,
    device: str | torch.device = "cpu",
    trust_pickle: bool = False,
) -> PyTorchTrial:
    """The trial in the checkpoint folder `path`, with its models in eval mode and its `wrap_state` objects restored.

    This runs the code stored in the checkpoint, unless `trial_class` is given. State that only pickle could
    store is loaded only with `trust_pickle`.
    """
    saved = open_checkpoint(locate(Path(path).expanduser().absolute())[0])
    manifest, device = saved.manifest, torch.device(device)
    if manifest is None:
        raise CheckpointError(
            f"{saved.path} was saved by {saved.layout}, so it holds no trial of ours. "
            "`harness checkpoint export` gives its weights, and `harness run --warm-start` puts them in a trial."
        )
    config = ExperimentConfig.model_validate(manifest.trial.config)
    scratch = Path(tempfile.mkdtemp(prefix="harness-trial-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    backend = SingleProcess(device, Team())

    def build(trial_class: type[PyTorchTrial]) -> tuple[Run, StateMap, PyTorchTrial]:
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
        context = PyTorchTrialContext(run)
        GlobalRng(device).seed(run.seed)  # so that what __init__ draws and does not save comes out as in training
        trial = trial_class(context)
        return run, StateMap(inference_parts(run, backend), references_of(trial, context, run)), trial

    with contextlib.ExitStack() as stack:
        if trial_class is None:
            stack.enter_context(_importing_from(_unpack_code(saved.path, manifest, scratch / "code")))
            trial_class = import_trial_class(config.entrypoint)
        stack.enter_context(GlobalRng(device).preserved())
        try:
            run, state, trial = build(trial_class)
        except (ValueError, RuntimeError) as error:
            if not lacks_a_process_group(error):
                raise
            start_group_of_one(device)  # it stays in the caller's process, so only a trial that needs it gets it
            run, state, trial = build(trial_class)
        _restore(saved, state, Loader(device, state.references, trust_pickle))
    for model in (*run.models, *run.objects.values()):
        if isinstance(model, torch.nn.Module):
            model.eval()
    return trial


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


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Two checkpoints, or the caller, may each have a `model_def`. None of them gets another's."""
    provided = {path.stem for path in folder.glob("*.py")}
    packages = [entry for entry in folder.iterdir() if not entry.is_symlink() and any(entry.glob("*.py"))]
    # A folder without __init__.py never shadows an installed package, so that package stays loaded.
    provided |= {p.name for p in packages if (p / "__init__.py").exists() or _is_no_installed_package(p.name)}
    provided -= {"harness", "trial_api", "__main__"}

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in provided}

    callers = take_out()
    sys.path.insert(0, str(folder))
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # for imports inside the trial's methods
        take_out()
        sys.modules.update(callers)


def _is_no_installed_package(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is None or spec.origin is None
