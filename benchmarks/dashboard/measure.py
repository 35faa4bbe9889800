"""`make bench-dashboard`: how soon a chart is drawn, what ten times the data costs, and what an open page costs."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page
from results import STEPS, TRIALS, losses
from serving import (
    HARNESS,
    HERE,
    OUR_CHART,
    chromium,
    make_home,
    new_page,
    open_until,
    our_dashboard,
    running,
    wait_for_port,
)

PEERS = Path(os.environ["PEERS"])  # the environment that has them
ROUNDS = 5
WINDOWS, WINDOW_SECONDS = 5, 40


def row(measure: str, against: str, ratio: str, target: str) -> str:
    return f"| {measure} | {against} | {ratio} | {target} |"


def seconds_of(browser: Browser, *deeds: Callable[[Page], None]) -> list[float]:
    """Return each one's median time, over rounds in which they take turns. A first round warms the disk's cache."""
    times: list[list[float]] = [[] for _ in deeds]
    for _ in range(ROUNDS + 1):
        for deed, own in zip(deeds, times, strict=True):
            with new_page(browser) as page:
                began = time.perf_counter()
                deed(page)
                own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def starting(browser: Browser, folder: Path) -> Iterator[str]:
    home = make_home(folder / "home", TRIALS, STEPS)
    subprocess.run(
        [PEERS / "bin/python", HERE / "results.py", folder], env=os.environ | {"TRACKIO_DIR": str(folder)}, check=True
    )

    def ours(route: str, chart: str) -> Callable[[Page], None]:
        def start(page: Page) -> None:
            with our_dashboard(home) as url:
                open_until(page, f"{url}#{route}", chart)

        return start

    def peer(port: int, path: str, chart: str, program: str, *arguments: object) -> Callable[[Page], None]:
        def start(page: Page) -> None:
            with running([PEERS / "bin" / program, *arguments], TRACKIO_DIR=folder, BROWSER="true"):
                wait_for_port(port)
                open_until(page, f"http://127.0.0.1:{port}/{path}", chart)

        return start

    peers = {
        "TensorBoard": peer(
            6006, "#timeseries", "line-chart :is(canvas, svg path)", "tensorboard", "--logdir", folder / "tensorboard"
        ),
        "optuna-dashboard": peer(
            8080, "dashboard/studies/1", ".scatterlayer .point", "optuna-dashboard", f"sqlite:///{folder}/optuna.db"
        ),
        "Trackio": peer(7860, "?project=search", "canvas", "trackio", "show", "--project", "search"),
    }
    screens = ours("/experiments/1", OUR_CHART), ours("/experiments/1/hyperparameters", "parallel-chart[data-drawn]")
    best, own, *others = seconds_of(browser, *screens, *peers.values())
    for name, seconds in zip(peers, others, strict=True):
        yield row(
            f"From the command to a chart of all {TRIALS:,} trials: {own:.1f} s",
            f"{name}, {seconds:.1f} s",
            f"{own / seconds:.2f}x",
            "under 1x",
        )
    yield row(
        f"The same to the best ten's curves: {best:.1f} s",
        "the quickest peer",
        f"{best / min(others):.2f}x",
        "under 1x",
    )


def drawing(browser: Browser, folder: Path) -> Iterator[str]:
    """Compare our whole screen with a page that has only Plotly's script and the same ten curves."""
    script = next(PEERS.glob("lib/*/site-packages/plotly/package_data/plotly.min.js"))
    traces = [{"y": list(losses(trial, STEPS))} for trial in range(10)]
    (plain := folder / "plotly.html").write_text(
        f'<div id="chart"></div><script src="{script.as_uri()}"></script>'
        f'<script>Plotly.newPlot("chart", {traces})</script>'
    )
    with our_dashboard(make_home(folder / "home", 10, STEPS)) as url:
        own, plotly = seconds_of(
            browser,
            lambda page: open_until(page, f"{url}#/experiments/1", OUR_CHART),
            lambda page: open_until(page, plain.as_uri(), ".scatterlayer path"),
        )
    yield row(
        f"An experiment's whole screen: {own:.2f} s",
        f"its ten curves alone in Plotly, {plotly:.2f} s",
        f"{own / plotly:.2f}x",
        "under 1x",
    )


def growth(browser: Browser, folder: Path) -> Iterator[str]:
    the_list, the_experiment = ("The list", "/", "tbody .badge"), ("The experiment", "/experiments/1", OUR_CHART)
    for what, tenth, sizes, screens in (
        ("10,000 trials", "1,000", [(1000, 10), (10_000, 10)], [the_list, the_experiment]),
        (
            "a million reports in one trial",
            "100,000",
            [(1, 100_000), (1, 1_000_000)],
            [the_list, ("The trial", "/trials/1", OUR_CHART)],
        ),
        ("a million reports in 100 trials", "100,000", [(100, 1000), (100, 10_000)], [the_experiment]),
    ):
        with contextlib.ExitStack() as stack:
            urls = [stack.enter_context(our_dashboard(make_home(folder / str(size), *size))) for size in sizes]
            for screen, route, selector in screens:
                few, many = seconds_of(browser, *(_opening(f"{url}#{route}", selector) for url in urls))
                yield row(f"{screen}, with {what}", f"{tenth}, {few:.2f} s", f"{many / few:.2f}x", "2x")


def _opening(url: str, selector: str) -> Callable[[Page], None]:
    return lambda page: open_until(page, url, selector)


def watching(browser: Browser, folder: Path) -> Iterator[str]:
    """Keep every core training, and open a trial's page for every other stretch of time."""
    cores = os.cpu_count() or 1
    os.environ |= {"HARNESS_HOME": str(folder), "HARNESS_SLOTS": str(cores)}
    seeds = f"--config=searcher.repeats={cores}"
    subprocess.run(
        [HARNESS, "experiment", "create", seeds, "--", "python", "busy.py"], cwd=HERE, capture_output=True, check=True
    )
    shares = []
    try:
        with our_dashboard(folder) as url, new_page(browser) as page:
            for _ in range(WINDOWS):
                page.goto("about:blank")
                closed = _share_of_the_trials(page)
                open_until(page, f"{url}#/trials/1", OUR_CHART)
                shares.append((closed, _share_of_the_trials(page)))
    finally:
        subprocess.run([HARNESS, "experiment", "kill", "1"], capture_output=True, check=True)
    slowdown = statistics.mean(closed / opened for closed, opened in shares)
    yield row("Training on every core beside a live trial's page", "the page closed", f"{slowdown:.4f}x", "1.01x")


def _share_of_the_trials(page: Page) -> float:
    """Return the processor time that the trials get in a second. It is far steadier than their batches are."""
    page.wait_for_timeout(5000)
    home = os.environ["HARNESS_HOME"]
    own = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "busy.py" in process.cmdline() and process.environ().get("HARNESS_HOME") == home:
                own.append(process)

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in own)

    began, before = time.monotonic(), used()
    page.wait_for_timeout(WINDOW_SECONDS * 1000)
    return (used() - before) / (time.monotonic() - began)


PARTS = {"starting": starting, "drawing": drawing, "growth": growth, "watching": watching}

if __name__ == "__main__":
    print("| Measure | Against | Ratio | Target |\n|---|---|---|---|", flush=True)
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder, chromium() as browser:
            os.environ["HARNESS_HOME"] = str(Path(folder, "home"))
            for line in PARTS[name](browser, Path(folder)):
                print(line, flush=True)
