"""Every action, from the page in Chromium, on experiments that are running."""

import pytest

from tests.support.lab import saved_state, wait_for

pytestmark = pytest.mark.browser

STATE = ".heading .badge >> nth=0"


def create(harness, *options, **keys):
    keys = {"batches": 100_000, "scheduling_unit": 1, "data": {"hold_at": 3, "crawl": 1}} | keys
    harness("experiment", "create", harness.config("showcase:Showcase", **keys), *options)


def edit_config(tab, old, new):
    editor = tab.page.locator("dialog textarea")
    text = editor.input_value()
    assert old in text
    editor.fill(text.replace(old, new))


def test_an_experiment_is_watched_paused_canceled_continued_forked_and_deleted(harness, serve, open_tab):
    tab = open_tab(serve(ONLY_THE_SERVERS="1"))
    tab.expect(".empty h3").to_have_text("No experiments yet")
    create(harness, name="live")
    tab.expect("tbody .badge").to_have_text("Running")
    tab.expect("tbody td:nth-child(6)").to_contain_text(" h")  # the time left
    tab.page.get_by_role("link", name="live").click()
    tab.expect("line-chart").to_have_count(2)
    drawn = len(tab.spec("loss (training)")["series"][0]["x"])
    wait_for(lambda: len(tab.spec("loss (training)")["series"][0]["x"]) > drawn)

    tab.press("Pause")
    tab.expect(STATE).to_have_text("Paused")
    tab.press("Activate")
    tab.expect(STATE).to_have_text("Running")
    tab.go("/trials/1/logs")
    tab.expect("log-view .divider").to_have_text(["Attempt 2"])
    tab.expect("log-view .line >> nth=-1").to_contain_text("training")
    tab.press("Cancel")
    tab.confirm("Go back")
    assert harness.trial()["state"] == "RUNNING"
    tab.press("Cancel")
    tab.confirm("Cancel experiment")
    tab.expect(STATE).to_have_text("Canceled")
    tab.expect("log-view .line").to_have_text(harness("trial", "logs", 1).splitlines())

    harness.release()
    length = harness.trial()["batches"] + 5
    tab.press("Continue")
    edit_config(tab, "batches: 100000", "batches: many")
    tab.press("Continue")
    tab.expect("dialog [role=alert]").to_contain_text("searcher.max_length.batches: expected a whole number")
    assert tab.page.evaluate("getSelection().toString().trim()") == "batches: many"
    tab.expect_a_refusal(400)
    edit_config(tab, "batches: many", f"batches: {length}")
    tab.page.keyboard.press("Escape")
    tab.confirm("Continue")
    tab.expect(STATE).to_have_text("Completed")
    assert (harness.trial()["batches"], harness.trial()["exact"]) == (length, True)

    tab.press("Fork")
    tab.page.get_by_label("At batch").fill("2")
    edit_config(tab, "hyperparameters:\n", "hyperparameters:\n  lr: 0.5\n")
    edit_config(tab, "hold_at: 3", "hold_at: 1000000")
    tab.confirm("Fork")
    tab.expect(".crumbs").to_contain_text("#2, fork of trial 1 at batch 2")
    tab.expect(".toast.note").to_contain_text(["hyperparameters.lr is new"])
    harness(
        "trial", "fork", 1, "--at-batch", 2, "--config", "hyperparameters.lr=0.5", "--config", "data.hold_at=1000000"
    )
    tab.expect(STATE).to_have_text("Completed")
    harness("experiment", "wait", 3)
    from_the_page, from_the_command = (harness.trial(each)["latest_checkpoint"]["path"] for each in (2, 3))
    assert saved_state(from_the_page) == saved_state(from_the_command)
    assert harness.json("experiment", "describe", 2)["provenance"]["command"] == "harness ui"
    launches = [(harness.experiment_folder(each) / "experiment.json").read_text() for each in (1, 2, 3)]
    assert [("HARNESS_SLOTS" in each, "ONLY_THE_SERVERS" in each) for each in launches] == [(True, False)] * 3

    tab.press("Edit")
    tab.page.get_by_label("Name").fill("renamed")
    tab.page.get_by_label("Labels").fill("a, b c,")
    tab.confirm("Save")
    tab.press("Archive")
    tab.expect(".heading .badge >> nth=1").to_have_text("Archived")
    assert {"name": "renamed", "labels": ["a", "b c"], "archived": True}.items() <= harness.json(
        "e", "describe", 2
    ).items()
    tab.press("Delete")
    tab.confirm("Delete experiment")
    tab.expect("tbody tr").to_have_count(2)
    assert not harness.experiment_folder(2).exists()


def test_the_queue_changes_priorities_and_trials_and_experiments_are_killed(harness, serve, open_tab):
    create(harness, name="search", searcher={"name": "random", "max_trials": 3})
    tab = open_tab(serve())
    tab.go("/queue")
    tab.expect('[aria-label="Slots"] .name').to_have_text(["search", "search"])
    create(harness, name="later", resources={"priority": 50})
    tab.expect('[aria-label="Waiting"] .name').to_have_text(["search", "later"])
    assert [row["Waits for"] for row in tab.save_csv("waiting")] == ["A free slot"] * 2
    tab.page.get_by_label("Priority of experiment 2").fill("1")
    tab.page.keyboard.press("Enter")
    tab.expect('[aria-label="Slots"] tbody').to_contain_text("later")
    assert harness.json("experiment", "config", 2)["resources"]["priority"] == 1

    tab.go("/trials/1")
    tab.press("Kill")
    tab.confirm("Kill trial")
    tab.expect(STATE).to_have_text("Canceled")
    tab.go("/")
    tab.press("Pause experiment 2")
    tab.expect("tbody .badge").to_have_text(["Paused", "Running"])
    tab.go("/experiments/1")
    tab.press("Kill")
    tab.confirm("Kill experiment")
    tab.expect(STATE).to_have_text("Canceled")
    tab.go("/queue")
    tab.expect(".empty h3").to_have_text("Nothing is running or waiting")


def test_a_long_log_a_pause_that_loses_work_a_reboot_and_a_restart_of_the_server(harness, serve, open_tab):
    (harness.code / "train.py").write_text("import time\nfor n in range(1000): print('line', n)\ntime.sleep(600)")
    harness("experiment", "create", harness.config("python -u train.py", max_restarts=1))
    tab = open_tab(dashboard := serve())
    tab.go("/trials/1/logs")
    tab.expect("log-view .line >> nth=-1").to_have_text("line 999")
    tab.reload()
    tab.expect("log-view .line").to_have_count(300)
    tab.press("Load older lines")
    tab.expect("log-view .line >> nth=0").to_have_text("line 400")
    tab.press("Pause")
    tab.expect("dialog").to_contain_text("Trial 1 has never saved a checkpoint")
    tab.confirm("Go back")

    harness.kill_everything(but=dashboard.process.pid)
    tab.expect(".banner").to_contain_text("No scheduler is running")
    tab.press("Resume them")
    tab.expect(".banner").to_be_empty()
    wait_for(lambda: dashboard.get("/trials/1")["attempts"] == 2)

    dashboard.close()
    tab.expect(".banner").to_contain_text("does not answer")
    tab.expect("h1").to_have_text("Trial 1")
    again = serve("--port", dashboard.url.rpartition(":")[2].rstrip("/"))
    tab.expect(".banner").to_contain_text("started again, with a new token")
    tab.page.reload()
    tab.page.get_by_label("Token").fill(again.token)
    tab.page.keyboard.press("Enter")
    tab.expect("log-view").to_contain_text("line 999")
    tab.complaints[:] = [each for each in tab.complaints if not each.startswith("Failed to load resource")]
