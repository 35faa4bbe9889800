"""Makes homes, starts dashboards, and times Chromium until a chart is drawn."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright
from results import losses

from harness.config.loading import config_from
from harness.policy.lifecycle import Action
from harness.protocol.events import MetricsReported
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.scheduler.searches.decisions import create_trial
from harness.service.submit import submission
from harness.store.home import Home
from harness.store.store import Store

HERE = Path(__file__).parent
HARNESS = Path(sys.executable).with_name("harness")
OUR_CHART = "line-chart[data-drawn]"
PATIENCE_SECONDS = 300
_FLAGS = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"


def make_home(root: Path, trials: int, steps: int) -> Path:
    """Store a completed search, as the scheduler would, without running it."""
    searcher = {"name": "random", "metric": "loss", "max_trials": trials, "max_length": steps}
    lr = {"type": "log", "base": 10, "minval": -5, "maxval": -1}
    config = config_from({"entrypoint": "python busy.py {{lr}}", "hyperparameters": {"lr": lr}, "searcher": searcher})
    with contextlib.closing(Store(Home.open(root))) as store:
        submission.create(store, submission.submission_of(config, HERE / "none.yaml", HERE, InitialCheckpoint()))
        with store.transaction():
            experiment = store.experiment(1)
            for number in range(trials):
                trial = create_trial(store, experiment, number) if number else store.trial(1)
                for step, loss in enumerate(losses(number, steps)):
                    store.add_report(
                        trial.id, step, MetricsReported(step, "validation", step, {"loss": loss}, time=step)
                    )
                store.transition(trial, Action.COMPLETE, batches=steps, total_batches=steps)
            store.transition(experiment, Action.COMPLETE)
    return root


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=[*_FLAGS.split(), "--disable-gpu"])


@contextlib.contextmanager
def new_page(browser: Browser) -> Iterator[Page]:
    """Yield a page with an empty cache."""
    with contextlib.closing(browser.new_context(viewport={"width": 1400, "height": 900})) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        yield context.new_page()


@contextlib.contextmanager
def running(command: Sequence[object], **variables: object) -> Iterator["subprocess.Popen[str]"]:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    words, quiet = list(map(str, command)), subprocess.DEVNULL
    with subprocess.Popen(
        words, env=environment, stdout=subprocess.PIPE, stderr=quiet, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def our_dashboard(home: Path) -> Iterator[str]:
    """Yield its URL, as soon as it has printed that."""
    with running([HARNESS, "ui", "--port", 0], HARNESS_HOME=home) as process:
        assert process.stdout is not None
        yield process.stdout.readline().strip()


def wait_for_port(port: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    sys.exit(f"Nothing listens on port {port}.")


def open_until(page: Page, url: str, selector: str) -> None:
    """Open the URL, and return once the element is there and the next frame has been drawn."""
    page.goto(url, wait_until="commit")
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, polling=10)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
