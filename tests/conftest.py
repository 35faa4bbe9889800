import pytest

from tests.support.command import Command
from tests.support.lab import Lab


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
