import os
import re

import pytest

from tests.support.command import Command
from tests.support.lab import Lab
from tests.support.warm import PRELOADED


def pytest_configure(config):
    os.environ["PJRT_DEVICE"] = "CPU"
    if config.option.markexpr == "xla":  # not for the other tests, since it patches torch
        PRELOADED.append("harness.runtime.backends.xla_spmd")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case that names a backend with a library of its own runs in that library's environment."""
    for item in items:
        arguments = repr(getattr(getattr(item, "callspec", None), "params", None))
        for library in re.findall(r"'(horovod|xla)(?:_spmd)?'", arguments):
            item.add_marker(library)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HARNESS_SLOTS", "4")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def harness(tmp_path):
    command = Command(tmp_path)
    yield command
    command.kill_everything()
