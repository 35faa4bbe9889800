"""Whether the library that a config needs is installed. None is imported, which would take seconds."""

import importlib.metadata
import os
import sys

from harness.checkpoint.stores.urls import check_store_library
from harness.config.experiment import ExperimentConfig
from harness.config.sections.entrypoint import ABSENT_LAUNCHERS
from harness.errors import InputError
from harness.policy.search.methods import method_of
from harness.system.libraries import check_installed

_INSTALL_XLA = "pip install 'torch==2.9.*' 'torch_xla==2.9.*'"
_LIBRARIES = {
    "horovod": ("horovod", "harness install horovod"),
    "xla": ("torch_xla", _INSTALL_XLA),
    "xla_spmd": ("torch_xla", _INSTALL_XLA),
}


def check_libraries(config: ExperimentConfig) -> None:
    if (launcher := config.entry.launcher) in ABSENT_LAUNCHERS:
        raise InputError(f"entrypoint: there is no {launcher} launcher. {ABSENT_LAUNCHERS[launcher]}")
    _check_backend(config)
    for library in method_of(config).libraries:
        check_installed(library, f"searcher.name {config.searcher.name}")
    if url := config.checkpoint_storage.url:
        check_store_library(url)


def _check_backend(config: ExperimentConfig) -> None:
    backend = config.runtime.backend
    if backend not in _LIBRARIES:
        return
    name, command = _LIBRARIES[backend]
    extra = [config.environment.variables(on_gpu).get("PYTHONPATH", "") for on_gpu in (False, True)]
    path = [*filter(None, os.pathsep.join(extra).split(os.pathsep)), *sys.path]
    library, torch = (next(iter(importlib.metadata.distributions(name=n, path=path)), None) for n in (name, "torch"))
    if library is None:
        fault = f"which {sys.executable} does not have"
    elif name == "horovod" and not any(file.match("torch/mpi_lib*") for file in library.files or ()):
        fault, command = "and the installed one was built without torch", f"pip uninstall horovod && {command}"
    elif name == "torch_xla" and torch and library.version.split(".")[:2] != torch.version.split(".")[:2]:
        fault = f"whose version {library.version} does not go with torch {torch.version}"
    else:
        return
    raise InputError(f"runtime.backend {backend} needs {name}, {fault}. Install it with: {command}")
