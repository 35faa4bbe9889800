"""`harness.load_trial`: a trained trial, outside any experiment."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.integrations.trust import OwnCode, own_code_of
from harness.store.local_copy import local_copy
from harness.training.inference.load_trial import restore_trial
from trial_api import PyTorchTrial


def load_trial(
    path: str | os.PathLike[str],
    trial_class: type[PyTorchTrial] | None = None,
    *,
    device: str | torch.device = "cpu",
    trust_code: bool = False,
    trust_pickle: bool = False,
    trial_kwargs: Mapping[str, Any] | None = None,
) -> PyTorchTrial:
    """Return the trial in the checkpoint folder `path`, with its models and `wrap_state` objects in eval mode.

    `path` may be an object store's URL, whose download is removed again.

    Without `trial_class`, this runs the code stored in the checkpoint. That needs `trust_code`, unless one of this
    home's trials saved it. State that only pickle could store is loaded only with `trust_pickle`, which trusts the
    code too. `trial_kwargs` go to the trial's `__init__`.
    """
    with local_copy(path) as copy:
        saved = open_checkpoint(locate(copy.path.expanduser().absolute())[0])
        if (manifest := saved.manifest) is None:
            raise CheckpointError(
                f"{saved.path} was saved by {saved.layout}, so it holds no trial of ours. "
                "`harness checkpoint export` gives its weights, and `harness run --warm-start` puts them in a trial."
            )
        if (own := own_code_of(saved.path, manifest.uuid)) is not None:
            saved.manifest, folders = _with_its_secrets(manifest, own), own.folders
        elif trial_class is not None or trust_code or trust_pickle:
            folders = []
        else:
            raise CheckpointError(
                f"{saved.path} was not saved by a trial of this home, and building its trial runs the code in its "
                "code.zip. If you trust its source, pass trust_code=True. Or pass your own trial_class."
            )
        return restore_trial(saved, trial_class, torch.device(device), folders, trust_pickle, trial_kwargs or {})


def _with_its_secrets(manifest: Manifest, own: OwnCode) -> Manifest:
    """Put back the passwords that a checkpoint hides and `__init__` may need, if the home's values otherwise match."""
    if (spec := own.spec) is None:
        return manifest

    def real(shown: Any, stored: Any) -> Any:
        return stored if spec.config.secrets.hidden_in(stored) == shown else shown

    config = manifest.trial.config | {"data": real(manifest.trial.config.get("data", {}), spec.config.data)}
    trial = manifest.trial.model_copy(update={"config": config})
    return manifest.model_copy(update={"trial": trial, "hyperparameters": real(manifest.hyperparameters, spec.hparams)})
