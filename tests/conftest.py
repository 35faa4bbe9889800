import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time

import pytest

from tests.support.command import Command
from tests.support.disk import Disk
from tests.support.executor import SharedExecutor
from tests.support.lab import Lab
from tests.support.paths import ROOT
from tests.support.scripts import Scripts
from tests.support.shared_disk import SharedDisk

OUT_OF_TIME = "this machine has not reached it in the time that CI has"
# The graphs stay the same, and only their machine code is slower.
XLA_COMPILES_QUICKLY = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)


def pytest_configure():
    os.environ["PJRT_DEVICE"] = "CPU"
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's thread would otherwise preempt the holder of a lock, and spin on it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case that names a backend with a library of its own runs in that library's environment."""
    for item in items:
        arguments = repr(getattr(getattr(item, "callspec", None), "params", None))
        for library in re.findall(r"'(horovod|xla)(?:_spmd)?'", arguments):
            item.add_marker(library)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    if time.time() > float(os.environ.get("START_NO_TEST_AFTER", "inf")):
        pytest.skip(OUT_OF_TIME)


@pytest.hookimpl(trylast=True, specname="pytest_collection_modifyitems")
def pytest_put_breadth_first(items):
    """If time may run out, run one case of every test before any second case. ORDER_SEED shuffles the files."""
    if "START_NO_TEST_AFTER" not in os.environ:
        return
    shuffled = random.Random(os.environ.get("ORDER_SEED", "")).sample(items, len(items))
    first_cases = {item.nodeid.partition("[")[0]: item for item in shuffled}
    files = list(dict.fromkeys(item.path for item in shuffled))
    items.sort(key=lambda item: (item not in first_cases.values(), files.index(item.path)))


def fail_a_skip_in_ci(report):
    """Turn a skip into a failure in CI, which installs all that the tests need except a GPU."""
    if os.environ.get("FORBID_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not re.search(rf"needs (a GPU|\w+ GPUs)|{OUT_OF_TIME}", reason):
            report.outcome = "failed"
            report.longrepr = f"In CI, only a test that needs a GPU may be skipped. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session")
def executor(tmp_path_factory, pytestconfig):
    is_for_xla = pytestconfig.option.markexpr == "xla"  # torch_xla patches torch, so no other test may have it
    preloads = ["harness.training.backends.xla_spmd"] if is_for_xla else []
    with contextlib.closing(SharedExecutor(tmp_path_factory.mktemp("unused-home"), preloads)) as executor:
        yield executor


@pytest.fixture
def lab(request, tmp_path, monkeypatch, executor):
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HARNESS_SLOTS", "4")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XLA_FLAGS", XLA_COMPILES_QUICKLY)
    lab = Lab(tmp_path, executor)
    yield lab
    lab.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Run the lab's trials on the CPU, and again on a GPU."""
    return request.param


@pytest.fixture(scope="session")
def references():
    return {}


@pytest.fixture
def reference(lab, references):
    """Return a `lab.run` that trains each config only once. Tests share its results, and must only read them."""

    def run(*arguments, **keys):
        key = json.dumps([arguments, keys], sort_keys=True)
        if key not in references:
            references[key] = lab.run(*arguments, **keys)
        return references[key]

    return run


@pytest.fixture
def determined(tmp_path):
    """Runs the Python that has real Determined, with its local storage in `tmp_path / "determined"`."""
    (tmp_path / "determined").mkdir()
    variables = os.environ | {"XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}

    def run(*arguments, cwd, **more):
        command = [os.environ["DETERMINED_PYTHON"], *map(str, arguments)]
        return subprocess.check_output(command, cwd=cwd, env=variables | more, text=True)

    return run


@pytest.fixture
def as_root():
    if os.getuid():
        pytest.skip("needs root, as `unshare --map-root-user --mount` gives")


@pytest.fixture
def disk(tmp_path, as_root):
    with contextlib.closing(Disk(tmp_path / "disk")) as disk:
        yield disk


@pytest.fixture
def shared_disk(tmp_path, as_root):
    with contextlib.closing(SharedDisk(tmp_path / "shared-disk")) as disk:
        yield disk


@pytest.fixture
def harness(tmp_path):
    command = Command(tmp_path)
    command.environment["XLA_FLAGS"] = XLA_COMPILES_QUICKLY
    yield command
    command.kill_everything()


@pytest.fixture(scope="session")
def warm_python():
    """The words that stand for `python` in an entrypoint."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"}
    program = ROOT / "tests/support/warm_python.py"
    with tempfile.TemporaryDirectory() as folder:  # A socket's path has to be short.
        command = [sys.executable, "-uP", program, "--serve", f"{folder}/socket"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            yield f"{sys.executable} -IS {program} {folder}/socket"
            server.kill()


@pytest.fixture
def scripts(lab, warm_python):
    return Scripts(lab, warm_python)
