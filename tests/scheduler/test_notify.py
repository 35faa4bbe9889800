import http.server
import json
import statistics
import threading

import pytest

from harness.config.loading import config_from
from harness.config.problems import ConfigError
from harness.service import control
from harness.service.forking.create import fork
from tests.scheduler.test_outages import stored_in, unmounted
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.service.test_leaks import unpacked
from tests.support.lab import make_config

SECRET = "T000/B000/hushhush"


@pytest.fixture
def webhook(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_an_end_is_posted_in_slacks_form_and_given_to_the_command_as_data(lab, webhook, monkeypatch):
    monkeypatch.setenv("SIGNATURE", "from the shell")
    name = "<!channel> & $(touch pwned) `touch pwned`"
    notify = {"webhook": webhook.url, "command": 'echo "$HARNESS_EVENT $SIGNATURE $HARNESS_MESSAGE" > told; cat > json'}
    result = lab.run(name=name, notify=notify)
    best = result.trial["best_validation"]["value"]
    message = f"Experiment 1 ({name}) completed. Best: loss={best:.6g}, by trial 1 at batch 12."
    notice = {"event": "ended", "experiment_id": 1, "state": "COMPLETED", "message": message}
    assert webhook.posts == [notice | {"text": message.replace("<!channel> &", "&lt;!channel&gt; &amp;")}]
    assert json.loads((lab.code / "json").read_text()) == notice
    assert (lab.code / "told").read_text() == f"ended from the shell {message}\n"
    assert not (lab.code / "pwned").exists()


def test_a_notice_names_the_best_that_the_leaderboard_does(lab, webhook):
    keys = {"notify": {"webhook": webhook.url}, "min_validation_period": {"batches": 4}}
    parent = lab.run(**keys)
    child = lab.finish(fork(lab.store, 1, 8, ["hyperparameters.lr=5.0"])["experiment_id"])
    own = child.trial["best_validation"]
    assert own["value"] > dict(parent.history(group="validation"))[8]
    assert webhook.posts[1]["message"].endswith(f"Best: loss={own['value']:.6g}, by trial 2 at batch 12.")
    seeds = lab.search(searcher={"repeats": 2}, **keys)
    mean = statistics.mean(each.trial["best_validation"]["value"] for each in seeds)
    assert webhook.posts[2]["message"].endswith(f"mean over 2 seeds: loss={mean:.6g}, by trial 3 and its repeats.")


def test_a_failure_comes_with_its_cause_and_a_pause_is_no_news(lab, webhook):
    notify = {"webhook": webhook.url}
    lab.run(SCORED, 1, choices(1, "fail"), notify=notify, **searcher("grid"))
    control.pause(lab.store, lab.submit(notify=notify))
    lab.finish(2, expect="PAUSED")
    lab.run("true", notify=notify | {"events": ["failed"]})
    lab.run("exit 3", notify=notify, expect="ERROR")
    assert [(post["event"], post["message"].partition(") ")[2]) for post in webhook.posts] == [
        ("failed", "completed, but 1 of 2 trials failed. Trial 2: RuntimeError: this sample fails"),
        ("failed", "failed. Trial 5: The command exited with code 3 before the trial had ended."),
    ]


def test_an_outage_is_told_once_however_many_schedulers_see_it(lab, webhook):
    lab.submit("true", notify={"webhook": webhook.url}, **stored_in(storage := lab.folder / "storage"))
    with unmounted(storage):
        for _ in range(2):
            lab.until(lambda: webhook.posts and lab.store.experiment(1).waiting_for)
    lab.finish(1)
    assert [post["event"] for post in webhook.posts] == ["waiting", "ended"]
    assert f"{storage}/experiment-1-" in webhook.posts[0]["text"]


def test_a_notice_that_fails_harms_nothing_and_its_address_is_shown_nowhere(lab, webhook):
    webhook.statuses = [503, 404]
    lab.write("hook.yaml", f"notify: {{webhook: {webhook.url}}}")
    lab.write("prints.py", f"from noisy import Noisy\nprint(open('hook.yaml').read())  # {webhook.url}")
    result = lab.run("prints:Noisy", notify={"webhook": webhook.url, "command": f"no-such-program {webhook.url}"})
    assert "notify.webhook answered with status 404" in result.log
    assert "notify.command exited with code 127" in result.log
    config = lab.store.experiment(1).config
    shown = [result.log, result.trial, config.as_shown(), config.as_trials_see_it(), unpacked(result.final)]
    assert (len(webhook.posts), SECRET in str(shown)) == (2, False)


@pytest.mark.parametrize("notify", [SECRET, {"webhook": SECRET}, {"webhook": [SECRET]}, {"webhok": SECRET}, [SECRET]])
def test_a_mistyped_address_is_not_quoted(notify):
    with pytest.raises(ConfigError, match="notify") as error:
        config_from(make_config(notify=notify))
    assert "hush" not in str(error.value)
