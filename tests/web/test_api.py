"""The API's answers. The client holds each of them against the OpenAPI document."""

import csv
import io
import json
import math
import random
import re
import shutil

import pytest
from torch import zeros
from torch.utils.tensorboard import SummaryWriter

from harness.protocol.events import MetricsReported
from harness.scheduler.searches.decisions import create_trial
from tests.service.test_leaks import SECRET, WITH_SECRETS
from tests.support.paths import SAMPLES

AWKWARD = [
    "",
    "0",
    "-1",
    "1",
    "2",
    "3",
    "9" * 30,
    "1e400",
    "nan",
    "é\x00<b>",
    "%",
    "1-0",
    "0:0:1",
    "9:0:1",
    "training",
    "loss",
]
LOSS = {"group": "training", "name": "loss"}


@pytest.fixture
def dashboard(lab, harness, serve):
    """It serves the lab's home, in which nothing runs unless the test runs it."""
    harness.home = lab.store.home.root
    harness.environment["HARNESS_HOME"] = str(harness.home)
    return serve()


def every_get(dashboard, experiment_id, trial_id):
    """Return the answer of each route that shows the experiment or the trial."""
    file_id = dashboard.get(f"/experiments/{experiment_id}/files")["items"][0]["id"]
    known = {"experiment_id": experiment_id, "trial_id": trial_id, "other_id": 1, "kind": "text", "file_id": file_id}
    needed = {"trial": [trial_id, 1], "tag": "notes", **LOSS}
    answers = {}
    for template, methods in dashboard.document["paths"].items():
        if "get" in methods and set(re.findall(r"{(\w+)}", template)) <= known.keys():
            params = {
                p["name"]: needed[p["name"]]
                for p in methods["get"].get("parameters", ())
                if p["in"] == "query" and p["required"]
            }
            route = template.removeprefix("/api/v1")
            statuses = (200, 400) if route.endswith("/fork") else 200  # Not every trial can be forked.
            answers[route] = dashboard.get(route.format(**known), expect=statuses, **params)
    return answers


def files_of(home):
    transient = ("-wal", "-shm")
    return {f: f.read_bytes() for f in home.rglob("*") if f.is_file() and not f.name.endswith(transient)}


def test_a_home_of_the_first_release_shows_what_the_commands_show_and_looking_changes_nothing(harness, serve):
    shutil.copytree(SAMPLES / "home-3-paused", harness.home)
    described = [
        harness.json("experiment", "describe", each["id"], "--metrics") for each in harness.json("e", "list", "-a")
    ]
    dashboard, before = serve(), files_of(harness.home)
    for experiment in described:
        for trial in experiment["trials"]:
            answers = every_get(dashboard, experiment["id"], trial["id"])
            history = trial.pop("metrics")["training"]
            assert trial.items() <= answers["/trials/{trial_id}"].items()
            drawn = [
                pair
                for c in answers["/curves"][:1]
                if c["trial_id"] == trial["id"]
                for pair in zip(c["x"], c["y"], strict=True)
            ]
            assert drawn == [(row["batches"], row["metrics"]["loss"]) for row in history]
        rows = answers["/experiments/{experiment_id}/leaderboard"]["items"]
        assert [trial["id"] for row in rows for trial in row["trials"]] == experiment["ranking"]
        assert [row["mean"] for row in rows] == [sample["mean"] for sample in experiment["samples"]]
        assert answers["/experiments/{experiment_id}"]["progress"] == experiment["progress"]
    assert any(sample["mean"] for experiment in described for sample in experiment["samples"])
    assert files_of(harness.home) == before


def test_awkward_arguments_get_an_answer_or_a_refusal_that_the_schema_describes(harness, serve):
    shutil.copytree(SAMPLES / "home-4", harness.home)
    dashboard, draw = serve(), random.Random(0)

    def value_for(schema):
        choices = [value for each in (schema, *schema.get("anyOf", ())) for value in each.get("enum", ())]
        return draw.choice(choices if choices and draw.random() < 0.8 else AWKWARD + ["1", "2"] * 8)

    for template, methods in dashboard.document["paths"].items():
        for _ in range(12 if "get" in methods else 0):
            fields = [each for each in methods["get"].get("parameters", ()) if each["required"] or draw.random() < 0.3]
            values = {each["name"]: value_for(each["schema"]) for each in fields}
            in_the_path = {name: values.pop(name) or "0" for name in re.findall(r"{(\w+)}", template)}
            dashboard.get(template.removeprefix("/api/v1").format(**in_the_path), expect=(200, 400, 404, 422), **values)
    assert {status for _, _, status in dashboard.answered} == {200, 400, 404, 422}
    assert dashboard.get("/experiments", limit=1001, expect=422)["detail"].startswith(
        "limit is '1001': Input should be less"
    )
    assert "There is no trial 99" in dashboard.get("/trials/99", expect=404)["detail"]
    for body in ({"priorty": 1}, {"priority": "1"}, {"labels": [" "]}, [], {"name": "\ud800"}):
        dashboard.call("PATCH", "/experiments/1", body, expect=422)


def test_looking_starts_no_scheduler_and_says_that_one_is_needed(lab, harness, dashboard):
    lab.write("train.py", "pass")
    lab.submit("python train.py")
    assert every_get(dashboard, 1, 1)["/status"]["needs_a_scheduler"]
    assert (harness.processes("harness.scheduler"), lab.store.attempts(1)) == ([], [])
    dashboard.post("/scheduler")
    dashboard.wait_until(1, "COMPLETED")
    assert not dashboard.get("/status")["needs_a_scheduler"]


def test_experiments_are_searched_filtered_sorted_and_paged(lab, dashboard):
    for number, (name, labels, loss) in enumerate(
        [("Größe 100%", ["a"], 3), ("beta", ["a", "b"], math.nan), ("Alpha", [], 1)], 1
    ):
        lab.submit(name=name, labels=labels, description=f"about {name[::-1]}", data={"nan": math.nan})
        lab.store.add_report(number, 0, MetricsReported(0, "validation", 1, {"loss": loss}))
    lab.store.execute("UPDATE experiments SET state = 'COMPLETED' WHERE id < 3")

    def ids(**query):
        return [each["id"] for each in dashboard.get("/experiments", **query)["items"]]

    assert (ids(), ids(limit=1, offset=1), dashboard.get("/experiments", limit=1)["total"]) == ([3, 2, 1], [2], 3)
    assert [ids(search=text) for text in ("GRÖSSE", "%", "ateb about", "#3", "none")] == [[1], [1], [2], [3], []]
    assert (ids(label="a"), ids(label=["a", "b"]), ids(state="active"), ids(state="failed")) == ([2, 1], [2], [3], [])
    assert (ids(sort="name", descending=False), ids(sort="best", descending=False), ids(sort="best")) == (
        [3, 2, 1],
        [3, 1, 2],
        [1, 3, 2],
    )
    assert dashboard.get("/experiments/2")["best"]["value"] == "NaN"
    assert dashboard.get("/labels")["items"] == [{"label": "a", "experiments": 2}, {"label": "b", "experiments": 1}]

    lab.store.execute("UPDATE experiments SET state = 'PAUSED' WHERE id = 3")
    assert (
        "Cannot archive experiment 3"
        in dashboard.call("PATCH", "/experiments/3", {"name": "x", "archived": True}, 400)["detail"]
    )
    assert dashboard.get("/experiments/3")["name"] == "Alpha"
    dashboard.call("PATCH", "/experiments/1", {"archived": True})
    assert (ids(), ids(archived=True)) == ([3, 2], [1])


def test_the_leaderboard_is_filtered_and_sorted_by_the_search_spaces_axes(lab, dashboard):
    hparams = {
        "lr": {"type": "log", "base": 10, "minval": -3, "maxval": -1, "count": 3},
        "act": {"type": "categorical", "vals": ["relu", None]},
    }
    lab.submit(hparams=hparams, searcher={"name": "grid", "repeats": 2})
    for number in range(12):
        trial = create_trial(lab.store, lab.store.experiment(1), number) if number else lab.store.trial(1)
        loss = trial.hparams["lr"] + (trial.hparams["act"] is None) + number % 2 * 0.5
        lab.store.add_report(trial.id, 0, MetricsReported(0, "validation", 1, {"loss": loss}))
    space = dashboard.get("/experiments/1/search-space")
    assert [(axis["name"], axis["scale"], axis["labels"]) for axis in space["axes"]] == [
        ("lr", "log", []),
        ("act", "categorical", ["relu", "null"]),
        ("loss", "linear", []),
    ]
    assert space["points"][3]["coordinates"] == pytest.approx([0.001, 1, 1.251])
    assert [point["rank"] for point in dashboard.get("/experiments/1/search-space", most=3)["points"]] == [1, 3, 5]
    board = dashboard.get("/experiments/1/leaderboard", within=["0:0.005:1e+300", "1:0.5:1"], sort=0, descending=True)
    assert [(row["rank"], row["values"]) for row in board["items"]] == [(6, [0.1, None]), (5, [0.01, None])]
    assert (board["total"], board["items"][0]["mean"], board["items"][0]["std"]) == pytest.approx((2, 1.35, 0.125**0.5))
    either_end = dashboard.get("/experiments/1/leaderboard", within=["0:0:0.005", "0:0.05:1", "1:0:0"])
    assert [row["values"] for row in either_end["items"]] == [[0.001, "relu"], [0.1, "relu"]]
    for trial_id, loss in ((1, 1.7e308), (2, -1.7e308)):
        lab.store.execute("DELETE FROM metrics WHERE trial_id = ?", trial_id)
        lab.store.add_report(trial_id, 0, MetricsReported(0, "validation", 1, {"loss": loss}))
    assert dashboard.get("/experiments")["items"][0]["best"] == {"trial_id": 2, "value": 0, "std": None}
    compared = dashboard.get("/comparison", trial=[1, 2, 3, 99])
    assert ([each["setting"] for each in compared["trials"]], compared["missing"]) == ([0, 0, 2], [99])
    assert [each["name"] for each in compared["hyperparameters"]] in (["act"], ["lr"])


def test_the_csv_has_every_report_and_no_formula(lab, dashboard):
    lab.submit()
    with lab.store.transaction():
        for number in range(5010):
            metrics = {"=cmd": number / 7 if number else "=1+1", "group": -number}
            lab.store.add_report(1, number, MetricsReported(number, "training", (number + 1) // 2, metrics))
    header, *rows = csv.reader(io.StringIO(dashboard.get("/reports.csv", trial=1).decode()))
    assert header == ["trial_id", "group", "batches", "epochs", "reported_at", "'=cmd", "metrics.group"]
    assert [row[-2:] for row in rows] == [["'=1+1", "0"], *([repr(n / 7), str(-n)] for n in range(1, 5010))]


def test_media_that_a_resume_has_superseded_is_dropped_and_a_torn_file_is_read_as_far_as_it_goes(lab, dashboard):
    (lab.code / "runs").mkdir()
    with SummaryWriter(lab.code / "runs") as writer:
        writer.add_text("from another day", "x", 0)
    lab.submit()
    folder = lab.store.home.tensorboard(1, 1)
    shutil.copytree(lab.code / "runs", folder.with_name("work") / "runs")
    for attempt, (start, steps) in enumerate([(None, (1, 2, 3)), (2, (2,))]):
        with SummaryWriter(folder, purge_step=start, filename_suffix=str(attempt)) as writer:
            for step in steps:
                writer.add_text("notes", f"<b>{step} of {attempt}</b>", step)
                writer.add_image("samples", zeros(3, 2, 2), step)
    with max(folder.iterdir()).open("ab") as torn:
        torn.write(b"\xff" * 20)
    with SummaryWriter(folder.with_name("work") / "logs") as writer:
        writer.add_text("own", "from the script's logger", 7)
    series = dashboard.get("/trials/1/media")["items"]
    assert [(each["tag"], each["count"]) for each in series] == [("samples", 2), ("logs/own", 1), ("notes", 2)]
    assert [each["text"] for each in dashboard.get("/trials/1/media/text", tag="notes")["items"]] == [
        "<b>1 of 0</b>",
        "<b>2 of 1</b>",
    ]
    assert dashboard.get(f"/trials/1/images/{series[0]['latest']['id']}").startswith(b"\x89PNG")
    dashboard.get(f"/trials/1/images/{series[2]['latest']['id']}", expect=404)


TELLS_ALL = """
import os
from noisy import Noisy

TOKEN = "hush-1"

class Trial(Noisy):
    def evaluate_batch(self, batch):
        told = str([self.plan, self.hparams, os.environ["HF_TOKEN"], os.environ["OTHER"]])
        print(told)
        self.context.get_tensorboard_writer().add_text("notes", told, 1)
        if self.context.current_train_batch() > 6:
            raise ValueError(told)
        return {"loss": 1, "on hush-1": 2, "told": told}
"""


def test_no_answer_has_a_secret(lab, dashboard, monkeypatch):
    monkeypatch.setenv("FROM_THE_SHELL", "hush-of-the-shell")
    lab.submit(name="plain")
    lab.store.execute("UPDATE experiments SET state = 'PAUSED'")
    lab.write("told.py", TELLS_ALL)
    lab.write(".env", "hush")
    lab.write("other.yaml", "environment: {environment_variables: [OTHER=hush]}")
    failed = lab.run(
        "told:Trial",
        **WITH_SECRETS,
        name="with hush-1",
        labels=["hush-1"],
        min_validation_period={"batches": 4},
        expect="ERROR",
    )
    answers = every_get(dashboard, failed.id, 2)
    files = answers["/experiments/{experiment_id}/files"]["items"]
    texts = {each["name"]: dashboard.get(f"/experiments/2/files/{each['id']}")["text"] for each in files}
    assert re.findall(f".{{0,60}}{SECRET}.{{0,20}}", json.dumps([answers, texts], default=bytes.decode).lower()) == []
    assert (texts[".env"], 'TOKEN = "********"' in texts["told.py"]) == (None, True)
    for route in ("/trials/{trial_id}", "/trials/{trial_id}/logs", "/trials/{trial_id}/media", "/comparison"):
        assert "********" in json.dumps(answers[route])
    assert dashboard.get("/curves", trial=2, group="validation", name="on ********")[0]["y"] == [2]
    dashboard.call("PATCH", "/experiments/2", {"labels": ["********", "new"]})
    assert lab.store.experiment(2).config.labels == ["hush-1", "new"]
