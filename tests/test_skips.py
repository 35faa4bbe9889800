"""In CI, a test may be skipped only for want of a GPU."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs a GPU")
def test_one_gpu(): ...

@pytest.mark.skipif(True, reason="needs two GPUs")
def test_two_gpus(): ...

@pytest.mark.skipif(True, reason="needs a file")
def test_marked(): ...

def test_in_its_body():
    pytest.skip("needs a server")
"""


@pytest.mark.parametrize(
    ("ci", "code", "summary", "refused"),
    [
        ("1", 1, "1 failed, 2 skipped, 2 errors", ["needs a file", "needs a server", "could not import 'absent'"]),
        ("", 0, "5 skipped", []),
    ],
)
def test_only_ci_refuses_a_skip_and_never_one_for_a_gpu(tmp_path, ci, code, summary, refused):
    (tmp_path / "test_cases.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    variables = {
        "FORBID_SKIPS": ci,
        "PYTHONPATH": str(ROOT),
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "--continue-on-collection-errors"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout.splitlines()[-1].partition(" in ")[0]) == (code, summary), done.stdout
    for reason in refused:
        assert f"only a test that needs a GPU may be skipped. Skipped: {reason}" in done.stdout
