"""Scripts that fork from a process which has made their opening imports."""

import json
from types import SimpleNamespace

import pytest

from harness.executors.local.opening_imports import opening_imports

FACTS = """
import atexit, json, logging, multiprocessing, os, pickle, random, signal, sys, tempfile
import numpy
import torch
import harness

class Own:
    pass

def square(number):
    return number * number, Own()

if __name__ == "__main__":
    warm = "harness.executors.local.warm_process" in open("/proc/self/cmdline").read()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        squares = [(value, type(own).__name__) for value, own in pool.map(square, [3])]
    os.environ["TMPDIR"] = os.getcwd()
    facts = {
        "temporary": os.path.relpath(tempfile.gettempdir()),
        "arguments": [sys.argv, sys.orig_argv[1:]],
        "folders": [os.path.relpath(each) for each in (__file__, sys.path[0], os.getcwd(), os.environ["PWD"])],
        "names": sorted(name for name in globals() if name.startswith("__")),
        "draws": [random.random(), numpy.random.rand(), torch.rand(1).item()],  # Loop would have them seeded.
        "handlers": [repr(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "loggers": [len(logging.getLogger(name).handlers) for name in ("", "harness")],
        "threads": torch.get_num_threads(),
        "pickled": [type(pickle.loads(pickle.dumps(Own()))).__name__, squares],
    }
    never_closed = open("facts.json", "w")
    json.dump([warm, facts], never_closed)
    atexit.register(print, "at exit")
    raise KeyError("at the end")
"""
DRAWS = """
import random
from lightning import Trainer
import numpy, torch
print("warm_process" in open("/proc/self/cmdline").read(), random.random(), numpy.random.rand(), torch.rand(1).item())
"""
REFUSES = """
import argparse, harness
print("50%", end="")
harness.report({"loss": 1})
argparse.ArgumentParser().parse_args()
"""


def script(lab, entrypoint, **keys):
    return lab.run(entrypoint, searcher={"max_length": None}, **keys)


def test_a_forked_script_cannot_be_told_from_a_new_process(lab):
    lab.write("facts.py", FACTS)
    line = """python -u facts.py {{name}} "$DET_SLOT_IDS" 'a  b' \\\n facts.p? """
    keys = {"hparams": {"name": "x; y"}, "expect": "ERROR"}
    warm, cold = (script(lab, entrypoint, **keys) for entrypoint in (line, f"true; {line}"))
    (is_warm, facts), (is_also_warm, cold_facts) = (
        json.loads((each.working_folder / "facts.json").read_text()) for each in (warm, cold)
    )
    assert (is_warm, is_also_warm) == (True, False)
    assert facts == cold_facts
    assert facts["arguments"][0] == ["facts.py", "x; y", "[0]", "a  b", "facts.py"]
    logs = [each.log.replace(str(each.working_folder), "") for each in (warm, cold)]
    assert logs[0] == logs[1]
    assert "KeyError: 'at the end'\nat exit" in logs[0]


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["name", "variable", "error"])
def test_a_script_that_would_notice_starts_cold(lab, cause):
    text = {
        "name": "from pstats import from_the_trial",
        "variable": "import os; os.environ['TORCH_COMPILE_DISABLE'] = '1'; assert torch._dynamo.config.disable",
        "error": "from torch import no_such_name",
    }[cause]
    if cause == "name":
        lab.write("pstats.py", "from_the_trial = True")
    lab.write("train.py", f"import torch\n{text}")
    result = script(lab, "python train.py", expect="ERROR" if cause == "error" else "COMPLETED")
    assert ("ImportError: cannot import name 'no_such_name'" in result.log) == (cause == "error")


@pytest.mark.slow
def test_a_library_that_was_edited_is_imported_anew(lab):
    (library := lab.folder / "libraries" / "timm.py").parent.mkdir()
    lab.write("train.py", "import timm\nprint('version', timm.VERSION)")
    keys = {"environment": {"environment_variables": [f"PYTHONPATH={library.parent}"]}}
    for version in (1, 22):
        library.write_text(f"VERSION = {version}")
        assert f"version {version}" in script(lab, "python train.py", **keys).log


@pytest.mark.slow
def test_a_lightning_script_is_forked_and_draws_what_a_new_process_does(lab):
    lab.write("train.py", DRAWS)
    warm, cold = (
        script(lab, line).log.splitlines()[-1].split() for line in ("python train.py", "exec python train.py")
    )
    assert (warm[0], cold[0], warm[1:]) == ("True", "False", cold[1:])


def test_a_refused_argument_is_not_retried_and_our_lines_begin_their_own(lab):
    lab.write("train.py", REFUSES)
    failed = script(lab, "python train.py --typo", max_restarts=3, expect="ERROR")
    assert failed.trial["attempts"] == 1
    assert failed.trial["message"].startswith("train.py: error: unrecognized arguments: --typo")
    assert "\n50%\nstep 1  validation  loss=1\n" in failed.log


def imports_of(folder, source, entrypoint="python train.py", search_path="/lib"):
    (folder / "train.py").write_text(source)
    spec = SimpleNamespace(snapshot=folder, code=folder / "work", config=SimpleNamespace(entrypoint=entrypoint))
    return opening_imports(spec, {"PYTHONPATH": search_path})


@pytest.mark.parametrize(
    ("source", "statements"),
    [
        ('"""Doc."""\nimport os, torch.nn as nn\nimport harness\nimport tqdm', ["import torch.nn", "import tqdm"]),
        ("import numpy\nfrom transformers import A as B, C", ["import numpy", "from transformers import A, C"]),
        ("import torch\nimport model\nimport lightning", ["import torch"]),
        ("import torch\nfrom . import model\nimport lightning", ["import torch"]),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch", []),
        ("import comet_ml\nimport torch", []),
        ("import numpy", []),
        ("import torch\nif", []),
    ],
)
def test_only_the_imports_before_anything_else_are_made_early(tmp_path, source, statements):
    assert imports_of(tmp_path, source) == statements


@pytest.mark.parametrize(
    ("entrypoint", "is_warm"),
    [
        (["python3", "train.py", "a;b"], True),
        ("python -u ./train.py --lr {{lr}}\n", True),
        ("python train.py > log", False),
        ("python train.py\npython train.py", False),
        ("python train.py $(date)", False),
        ("A=1 python train.py", False),
        ("python -O train.py", False),
        ("python missing.py", False),
        ("torchrun train.py", False),
        ("python train.py 'open", False),
    ],
)
def test_only_a_command_that_just_runs_a_script_is_forked(tmp_path, entrypoint, is_warm):
    assert bool(imports_of(tmp_path, "import torch", entrypoint)) == is_warm


def test_a_search_path_that_may_hold_other_libraries_rules_it_out(tmp_path):
    assert not imports_of(tmp_path, "import torch", search_path="/lib:vendor")
    assert not imports_of(tmp_path, "import torch", search_path=f"/lib:{tmp_path}/work/vendor")
