import json
import os
import shutil
import subprocess
import sys
import urllib.request

import pytest

from tests.support.paths import ROOT

PREDICT = """
import sys, harness, torch
trial = harness.load_trial(sys.argv[1])
batches = list(trial.build_validation_data_loader())
print(float(torch.cat([trial.model(images).argmax(1) == labels for images, labels in batches]).float().mean()))
"""

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    output_of(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize(("source", "epochs", "least_accuracy"), [("wheel", 30, 0.97), ("git", 2, 0.9)])
def test_the_digits_example_trains_outside_the_checkout(source, epochs, least_accuracy, environment, tmp_path):
    if source == "wheel":
        output_of(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pip insists on a host
    output_of(environment / "pip", "uninstall", "--yes", "trial-harness")
    options = "--no-compile", "--constraint", ROOT / "constraints.txt"
    output_of(environment / "pip", "install", *options, f"trial-harness[examples] @ {url}")
    assert list(environment.parent.glob("lib/*/site-packages/trial_api/py.typed"))

    shutil.copytree(ROOT / "examples/digits", tmp_path / "digits")
    outside = {"cwd": tmp_path, "env": os.environ | {"HARNESS_HOME": str(tmp_path / "home"), "OMP_NUM_THREADS": "1"}}
    output_of(
        environment / "harness", "run", "digits/const.yaml", f"--config=searcher.max_length.epochs={epochs}", **outside
    )
    trial = json.loads(output_of(environment / "harness", "trial", "describe", "1", "--json", **outside))
    assert trial["metrics"]["validation"][-1]["metrics"]["accuracy"] >= least_accuracy
    accuracy = output_of(environment / "python", "-c", PREDICT, trial["best_checkpoint"]["path"], **outside)
    assert float(accuracy) == pytest.approx(trial["best_validation"]["value"])

    with subprocess.Popen(
        [environment / "harness", "ui", "--port=0"], stdout=subprocess.PIPE, text=True, **outside
    ) as ui:
        try:
            url, query = ui.stdout.readline().strip().split("?")
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            assert json.load(fetch(f"{url}api/v1/experiments?{query}"))["items"][0]["name"] == "digits"
            for file in (each for each in (ROOT / "harness/web/static").rglob("*") if each.is_file()):
                assert fetch(f"{url}{file.relative_to(ROOT / 'harness/web')}?{query}").read() == file.read_bytes()
        finally:
            ui.terminate()
