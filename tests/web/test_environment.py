"""An action runs in the experiment's own environment, and never in the server's."""

import json
import sqlite3
import sys

import pytest

from tests.support.lab import wait_for

SCRIPT = """
import json, os
print("seen", json.dumps({"variables": dict(os.environ), "data": os.environ.get("DATA_DIR", "the default")}))
"""


def submit(harness, *options, **variables):
    (harness.code / "train.py").write_text(SCRIPT)
    usual, harness.environment = harness.environment, harness.environment | variables
    harness("experiment", "create", harness.config("python train.py"), *options)
    harness.environment = usual


def last_seen(dashboard):
    return json.loads(dashboard.get("/trials/1/logs", search="seen")["lines"][-1]["text"].removeprefix("seen"))


def wait_until_it_forgets(dashboard, experiment_id=1):
    wait_for(lambda: not dashboard.get(f"/experiments/{experiment_id}/continue")["has_its_shells_variables"])


def test_activating_and_continuing_get_nothing_of_the_server(harness, serve):
    path = f"{harness.environment['PATH']}:/the/submitters"
    submit(harness, "--paused", DATA_DIR="/mine", UNUSED="x", PATH=path, HARNESS_SLOTS="3")
    dashboard = serve(DATA_DIR="/the/servers", ONLY_THE_SERVERS="1", HARNESS_SLOTS="1")
    dashboard.post("/experiments/1/activate")
    dashboard.wait_until(1, "COMPLETED")
    seen = last_seen(dashboard)
    assert (seen["data"], "ONLY_THE_SERVERS" in seen["variables"]) == ("/mine", False)

    wait_until_it_forgets(dashboard)
    for action in ("/experiments/1/continue", "/trials/1/fork"):
        assert "experiment 1 names DATA_DIR, which the shell" in dashboard.post(action, expect=400)["detail"]
    with_data = "environment: {environment_variables: [DATA_DIR=/new]}\n"
    dashboard.post("/experiments/1/continue", {"config": dashboard.get("/experiments/1/continue")["yaml"] + with_data})
    dashboard.wait_until(1, "COMPLETED")
    seen = last_seen(dashboard)
    variables = seen["variables"]
    assert (seen["data"], variables["HARNESS_SLOTS"], variables["PATH"].endswith(path)) == ("/new", "3", True)
    assert not {"ONLY_THE_SERVERS", "UNUSED"} & variables.keys()

    wait_until_it_forgets(dashboard)
    harness("experiment", "continue", 1, "--follow")
    assert "/the/submitters" not in last_seen(dashboard)["variables"]["PATH"]


@pytest.mark.parametrize("python", ["/gone/python", "/bin/false"])
def test_without_its_own_python_an_experiment_is_not_trained_and_can_be_deleted(harness, serve, python):
    submit(harness, "--paused")
    with sqlite3.connect(harness.home / "harness.db") as database:
        database.execute(
            "UPDATE experiments SET launch = replace(launch, ?, ?)",
            (f'"python": "{sys.executable}"', f'"python": "{python}"'),
        )
    dashboard = serve()
    assert (
        f"Experiment 1 ran on {python}, which cannot" in dashboard.post("/experiments/1/activate", expect=400)["detail"]
    )
    assert dashboard.get("/experiments/1")["state"] == "PAUSED"
    dashboard.call("DELETE", "/experiments/1")
    assert not harness.experiment_folder().exists()
