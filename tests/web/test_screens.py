"""Every screen in Chromium, on experiments that have really run. Its figures are held against the commands'."""

import contextlib
import http.client
import http.server
import json
import statistics
import threading
import zipfile

import pytest
import safetensors.torch
import torch
from PIL import Image

import harness as platform
from tests.support.command import Command
from tests.support.dashboard import Dashboard
from tests.support.lab import wait_for

pytestmark = pytest.mark.browser

HOSTILE = "=<img src=x onerror=alert(1)>"
ODD = "=<i>odd</i> (training)"
ROUTES = [
    *("/", "/compare", "/compare?trials=1,2,3,4", "/queue", "/checkpoints", "/api", "/nowhere"),
    *(f"/experiments/{each}" for each in (1, 2, 3, 4, 5)),
    *(f"/experiments/5/{tab}" for tab in ("hyperparameters", "rungs", "checkpoints", "config", "code", "provenance")),
    *(f"/trials/1/{tab}" for tab in ("metrics", "logs", "media", "resources", "checkpoints", "forks", "details")),
    *(f"/trials/2/{tab}" for tab in ("metrics", "media", "forks")),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """1 is paused, killed and forked as 3. 2 fails on two ranks. 4 has three seeds, and 5 is a halving search."""
    harness = Command(tmp_path_factory.mktemp("showcase"))

    def create(*options, **keys):
        config = harness.config("showcase:Showcase", **{"batches": 40, "scheduling_unit": 1} | keys)
        harness("experiment", "create", config, *options)

    data = {"pause_at": [12], "kill_at": [25], "logs_media": True}
    create(name=HOSTILE, labels=[HOSTILE, "base"], data=data, max_restarts=1, min_validation_period={"batches": 10})
    with (harness.code / "showcase.py").open("a") as source:
        source.write("# <script>edited</script>\n")
    create(name="two ranks", resources={"slots_per_trial": 2}, data={"raise_at": 15, "rank": 1})
    harness("experiment", "wait", 1)
    harness("trial", "fork", 1, "--at-batch", 30, "--config", "hyperparameters.lr=0.001", "--config", "name=cool-down")
    create(name="seeds", batches=8, searcher={"repeats": 3})
    harness("experiment", "wait", 4)
    hparams = {
        "lr": {"type": "log", "base": 10, "minval": -4, "maxval": -1},
        "width": {"type": "categorical", "vals": [16, 2, 8]},
    }
    searcher = {"name": "async_halving", "max_trials": 12, "num_rungs": 2, "divisor": 4}
    create(name="sweep", batches=16, hparams=hparams, searcher=searcher, labels=["base"])
    for experiment_id, code in ((5, 0), (3, 0), (2, 1)):
        harness("experiment", "wait", experiment_id, expect=code)
    with contextlib.closing(Dashboard(harness)) as harness.dashboard:
        yield harness
    harness.kill_everything()


@pytest.fixture
def tab(home, open_tab):
    return open_tab(home.dashboard)


def history(home, trial_id, name="loss", group="training"):
    return [(row["batches"], row["metrics"][name]) for row in home.trial(trial_id)["metrics"][group]]


def points(line):
    return list(zip(line["x"], line["y"], strict=True))


@pytest.mark.parametrize(("theme", "width"), [("light", 1400), ("dark", 375)])
def test_every_screen_draws_fits_and_shows_users_text_as_text(home, open_tab, theme, width):
    tab = open_tab(home.dashboard, color_scheme=theme, viewport={"width": width, "height": 800})
    for route in ROUTES:
        tab.go(route)
        faults = tab.page.evaluate("""() => ({
            sideways: document.documentElement.scrollWidth > innerWidth,
            unfinished: document.querySelectorAll(".skeleton, .empty [role=alert], :not([data-drawn]) > canvas").length,
            markup: document.querySelectorAll("main :is(script, img[src=x]), h3 i, .text b").length,
            nonsense: document.body.innerText.match(/undefined|\\[object|NaN%/)?.[0],
            unnamed: [...document.querySelectorAll("button, a, input, select")]
                .filter(each => !(each.textContent.trim() || each.ariaLabel || each.labels?.length))
                .filter(each => !each.querySelector("img[alt]")).length,
        })""")
        assert not any(faults.values()), (route, faults)
    assert tab.page.evaluate("document.documentElement.dataset.theme") == theme


def test_the_list_is_searched_filtered_and_sorted_and_its_url_brings_all_that_back(home, tab):
    assert "token" not in tab.page.url
    listed = {row[2]: row for row in tab.rows("Experiments")}
    assert listed["two ranks"][3].startswith("Failed")
    assert listed["sweepbase"][6] == f"{home.json('e', 'describe', 5)['samples'][0]['mean']:.5g}loss"
    tab.page.get_by_label("Label", exact=True).select_option("base")
    tab.press("Name")
    tab.reload()
    assert [row[1] for row in tab.rows("Experiments")] == ["1", "3", "5"]
    assert [row["Name"] for row in tab.save_csv("experiments")] == [f"'{HOSTILE}", "cool-down", "sweep"]
    tab.page.keyboard.press("/")
    tab.page.keyboard.type("SWE")
    tab.expect("tbody tr").to_have_count(1)
    tab.page.get_by_label("State").select_option("failed")
    tab.expect(".empty h3").to_have_text("No experiment matches")
    tab.page.get_by_text("Clear the filters").click()
    tab.expect("tbody tr").to_have_count(5)


def test_a_trials_curves_have_its_reports_its_events_and_every_control(home, tab):
    tab.go("/trials/1")
    spec, reports = tab.spec("loss (training)"), history(home, 1)
    assert points(spec["series"][0]) == reports
    events = [(marker["kind"], marker["x"]) for marker in spec["markers"]]
    assert {("pause", 12), ("resume", 12), ("checkpoint", 40)} < set(events)
    assert [kind for kind, _ in events if kind != "checkpoint"] == ["pause", "resume", "crash", "resume"]
    assert any("Attempt 3 resumed at" in row[3] for row in tab.rows("History"))
    odd = tab.spec(ODD)["series"][0]
    assert (max(odd["y"]), odd["notFinite"]) == (100, [22])

    tab.chart(ODD).hover(position={"x": 5, "y": 100})
    for _ in range(22):
        tab.chart(ODD).press("ArrowRight")
    tab.expect(".tooltip:visible").to_contain_text("NaN or infiniteat 22")

    tab.page.get_by_label("Smoothing").press("End")
    tab.page.get_by_label("Log scale").check()
    tab.press("Epoch")
    tab.reload()
    spec = tab.spec("loss (training)")
    assert (spec["isLog"], points(spec["series"][0]["behind"][0])) == (True, [(x / 5, y) for x, y in reports])
    weights = [0.999**age for age in reversed(range(40))]
    assert spec["series"][0]["y"][-1] == pytest.approx(statistics.fmean([y for _, y in reports], weights))
    assert ("pause", 2.4) in [(marker["kind"], marker["x"]) for marker in spec["markers"]]

    tab.go("/trials/1?smoothing=0.999&zoom=10,40")
    assert tab.spec("loss (training)")["series"][0]["y"] == pytest.approx(spec["series"][0]["y"][8:])

    tab.press("Wall time")
    times = [report["time"] for report in home.json("e", "metrics", 1, "--group", "training")]
    seconds = tab.spec("loss (training)")["series"][0]["x"]
    assert [x - seconds[0] for x in seconds] == pytest.approx([time - times[0] for time in times], abs=1e-4)


def test_a_chart_zooms_by_dragging_and_by_keys_and_is_saved(home, tab):
    tab.go("/trials/1")
    chart = tab.chart("loss (training)")
    tab.drag(chart, (0.4, 0.5), (0.7, 0.5))
    low, high = tab.spec(ODD)["zoom"]
    assert 10 < low < high < 32
    assert tab.spec("loss (training)")["series"][0]["x"] == list(range(int(low), int(high) + 2))
    chart.press("0")
    chart.press("ArrowLeft")
    tab.expect(".tooltip:visible").to_contain_text("Trial 1")
    chart.press("+")
    low, high = tab.spec(ODD)["zoom"]
    assert high - low == pytest.approx(39 / 2)
    tab.press("Reset zoom")

    assert [(int(row["batches"]), float(row["loss"])) for row in tab.save_csv("loss (training)")] == history(home, 1)
    with Image.open(tab.save("Save loss (training) as PNG")) as picture:
        assert (picture.format, picture.width > 600) == ("PNG", True)
        assert (59, 91, 219) in {colour for _, colour in picture.convert("RGB").getcolors(1 << 20)}


def test_a_failure_is_on_top_with_its_remedy_and_the_log_is_read_by_rank_and_searched(home, tab):
    tab.go("/trials/2")
    tab.expect(".notice.bad").to_contain_text("the trial's own mistake")
    tab.expect(".notice.bad .command >> nth=-1").to_contain_text(f"harness experiment continue 2 --code {home.code}")
    tab.page.get_by_text("Open its log").click()
    tab.expect("log-view").to_contain_text("from rank 0 at 10")
    tab.page.get_by_label("Rank").select_option("1")
    tab.page.get_by_label("Search the log").fill("ALERT(1)")
    tab.expect("log-view .line").to_have_text(
        [f"[rank 1] <img src=x onerror=alert(1)> from rank 1 at {n}" for n in (0, 10)]
    )
    tab.expect("log-view mark").to_have_text(["alert(1)"] * 2)


def test_images_text_resources_and_forks(home, tab):
    tab.go("/trials/1/media")
    tab.expect(".picture img").to_have_js_property("naturalWidth", 34)
    tab.expect("pre.text").to_have_text("<b>text</b> at 30")
    tab.page.get_by_label("Step of samples").press("Home")
    tab.page.get_by_label("Step of notes").press("ArrowLeft")
    tab.expect(".picture img").to_have_js_property("naturalWidth", 4)
    tab.expect("pre.text").to_have_text("<b>text</b> at 20")
    tab.go("/trials/1/resources")
    rates = [
        each["batches_per_second"] for each in home.json("trial", "usage", 1) if each["batches_per_second"] is not None
    ]
    assert [y for series in tab.spec("Batches per second")["series"] for y in series["y"]] == rates
    tab.go("/trials/3/forks")
    assert [row[:3] for row in tab.rows("Forks")] == [
        ["Trial 1", "From scratch", HOSTILE],
        ["Trial 3", "Fork at batch 30", "cool-down"],
    ]


def test_a_search_has_the_commands_leaderboard_and_parallel_coordinates_filter_it(home, tab):
    described = home.json("experiment", "describe", 5)
    trials = {trial["id"]: trial for trial in described["trials"]}
    tab.go("/experiments/5")
    assert [row[2] for row in tab.rows("Leaderboard")] == [f"Trial {each}" for each in described["ranking"][:10]]
    assert [series["label"] for series in tab.spec("loss (validation)")["series"]] == [
        row[2] for row in tab.rows("Leaderboard")
    ]
    saved = tab.save_csv("leaderboard")
    assert [(int(row["Trial"]), float(row["lr"])) for row in saved] == [
        (n, trials[n]["hyperparameters"]["lr"]) for n in described["ranking"]
    ]
    tab.press("Next trials")
    assert [row[1] for row in tab.rows("Leaderboard")] == ["11", "12"]

    def listed():
        return [int(row[2].removeprefix("Trial ")) for row in tab.rows("Leaderboard")]

    tab.go("/experiments/5/hyperparameters")
    plot = tab.page.locator("parallel-chart")
    at_the_first_axis = 72 / plot.bounding_box()["width"]
    tab.drag(plot, (at_the_first_axis, 0.05), (at_the_first_axis, 0.5))
    (interval,) = plot.evaluate("chart => chart.current.within")
    kept = [
        n for n in described["ranking"] if interval["low"] <= trials[n]["hyperparameters"]["lr"] <= interval["high"]
    ]
    assert (listed(), 0 < len(kept) < 10) == (kept, True)
    tab.press("Remove the filter on lr")
    tab.press("Filter…")
    for width in ("2", "16"):
        tab.page.get_by_label(width, exact=True).check()
    tab.confirm("Filter")
    assert listed() == [n for n in described["ranking"] if trials[n]["hyperparameters"]["width"] != 8]
    assert {
        row["Hyperparameter"]: float(row["Share"]) for row in tab.save_csv("Importance (over 12 samples)")
    } == pytest.approx(described["importance"]["shares"])
    assert len(tab.spec("loss (by lr)")["space"]["points"]) == 12

    tab.go("/experiments/5/rungs")
    finished = sum(trial["batches"] == 16 for trial in trials.values())
    assert [(row[0], *row[2:6]) for row in tab.rows("Rungs of bracket 1")] == [
        ("4", "12", str(finished), "0", str(12 - finished)),
        ("16", str(finished), "–", "–", "–"),  # noqa: RUF001 (the page's sign for nothing)
    ]


def test_seeds_have_their_mean_and_spread(home, tab):
    described = home.json("experiment", "describe", 4)
    columns = list(
        zip(*([loss for _, loss in history(home, trial["id"])] for trial in described["trials"]), strict=True)
    )
    for route in ("/experiments/4", f"/compare?trials={','.join(map(str, described['ranking']))}&seeds=mean"):
        tab.go(route)
        (series,) = tab.spec("loss (training)")["series"]
        assert series["y"] == pytest.approx(list(map(statistics.mean, columns)))
        assert series["spread"] == pytest.approx(list(map(statistics.stdev, columns)))
        tab.page.get_by_label("Mean over seeds").uncheck()
        assert len(tab.spec("loss (training)")["series"]) == 3


def test_config_code_and_provenance(home, tab):
    tab.go("/experiments/2/config")
    assert tab.save("YAML").read_text() == home("experiment", "config", 2)
    tab.go("/experiments/2/code")
    tab.expect(".listing").to_contain_text("# <script>edited</script>")
    tab.page.get_by_role("link", name="noisy.py").click()
    tab.expect(".listing").to_contain_text("class Noisy(PyTorchTrial)")
    tab.go("/experiments/2/provenance?find=torch")
    tab.expect(".facts").to_contain_text("harness experiment create")
    assert any(row[0] == "torch" and torch.__version__.startswith(row[1]) for row in tab.rows("Packages"))


def test_trials_that_are_picked_anywhere_are_compared(home, tab):
    for experiment_id in (1, 3):
        tab.page.get_by_label(f"Compare the best trial of experiment {experiment_id}").check()
    tab.page.get_by_role("link", name="Compare 2").last.click()
    tab.page.get_by_label("Trials to add").fill("2, 999")
    tab.page.keyboard.press("Enter")
    tab.expect(".notice.waiting").to_contain_text("There is no trial 999")
    drawn = tab.spec("loss (training)")["series"]
    assert [points(series) for series in drawn] == [history(home, trial_id) for trial_id in (1, 3, 2)]
    assert tab.save_csv("hyperparameters") == [{"Differs in": "lr", "Trial 1": "", "Trial 3": "0.001", "Trial 2": ""}]
    assert ["resources.slots_per_trial", "1", "1", "2"] in tab.rows("Config")
    tab.expect("details:has-text('showcase.py') .added").to_have_text(["+# <script>edited</script>"])
    tab.press("Trial 3 · cool-down")
    assert len(tab.spec("loss (training)")["series"]) == 2
    tab.press("Remove trial 2")
    tab.expect(".patch").to_have_count(0)


def test_checkpoints_have_their_lineage_and_are_downloaded_and_exported(home, tab, tmp_path):
    tab.go("/checkpoints?sort=size")
    assert {row["Checkpoint"] for row in tab.save_csv("checkpoints")} == {
        each["uuid"] for number in range(1, 6) for each in home.json("experiment", "list-checkpoints", number)
    }
    tab.go("/experiments/3/checkpoints?sort=metric")
    best = home.trial(3)["best_checkpoint"]
    first = tab.rows("Checkpoints")[0]
    assert (first[0], first[5]) == (best["uuid"][:8], "fork of trial 1 at batch 30")
    tab.press(f"Download or export checkpoint {first[0]}")
    with zipfile.ZipFile(tab.save("Download")) as archive:
        archive.extractall(tmp_path)
    (folder,) = tmp_path.iterdir()
    assert json.loads((folder / "manifest.json").read_text())["uuid"] == best["uuid"]
    weights = platform.load_trial(folder, trust_code=True).model.state_dict()

    tab.press(f"Download or export checkpoint {first[0]}")
    tab.page.get_by_label("Format").select_option("safetensors")
    exported = safetensors.torch.load_file(tab.save("Download"))
    assert [
        torch.equal(next(v for k, v in exported.items() if k.endswith(name)), weights[name])
        for name in ("0.weight", "3.bias")
    ] == [True] * 2

    wait_for(lambda: not any((home.home / "downloads/prepared/3").iterdir()))


def test_the_keyboard_reaches_a_trial_and_the_theme_is_remembered(tab):
    for _ in range(40):
        tab.page.keyboard.press("Tab")
        if tab.page.evaluate("document.activeElement.textContent") == "sweep":
            break
    tab.page.keyboard.press("Enter")
    tab.expect("h1").to_have_text("sweep")
    tab.expect("main").to_be_focused()
    tab.button("Delete").press("Enter")
    tab.expect("dialog button:focus").to_have_text("Go back")
    tab.page.keyboard.press("Escape")
    tab.expect("main button:focus").to_have_text("Delete")
    tab.button("Switch to the dark theme").press("Space")
    tab.reload()
    tab.expect("body").to_have_css("background-color", "rgb(15, 18, 24)")


def test_the_reference_lists_every_route_and_what_is_missing_says_so(home, tab):
    tab.page.goto(f"{tab.url}api/v1/docs")
    tab.expect("details").to_have_count(sum(map(len, home.dashboard.document["paths"].values())))
    tab.go("/trials/999")
    tab.expect(".empty").to_contain_text("There is no trial 999")
    tab.expect_a_refusal(404)


def test_it_works_behind_a_proxy_that_takes_off_its_prefix_and_rewrites_the_host(home, open_tab):
    prefix, target = "/user/me/proxy", home.dashboard.url.removeprefix("http://").rstrip("/")

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.closing(http.client.HTTPConnection(target)) as connection:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                connection.request(
                    self.command, self.path.removeprefix(prefix), body, dict(self.headers) | {"Host": target}
                )
                response = connection.getresponse()
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response.read())

        do_PATCH = do_GET  # noqa: N815

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        tab = open_tab(home.dashboard, f"http://localhost:{proxy.server_port}{prefix}/")
        tab.go("/trials/1/media")
        tab.expect(".picture img").to_have_js_property("naturalWidth", 34)
        tab.go("/experiments/4")
        for action in ("Archive", "Unarchive"):
            tab.press(action)
        tab.expect(".toast >> nth=-1").to_contain_text("Unarchived")
        assert [cookie["path"] for cookie in tab.page.context.cookies()] == [prefix]
        tab.page.goto("about:blank")
        proxy.shutdown()


def evaluate(tab, module, expression):
    return tab.page.evaluate(f"import('./static/{module}.js').then(m => {expression})")


def test_the_pages_own_rules(tab):
    def labels(domain, **options):
        return evaluate(
            tab, "charts/scales", f"new m.Scale({domain}, [0, 200], {json.dumps(options)}).ticks(40).map(t => t.label)"
        )

    assert labels([0, 0.31]) == ["0", "0.1", "0.2", "0.3"]
    assert labels([1_000_000, 1_000_002], isWhole=True) == ["1M", "1,000,001", "1,000,002"]
    assert labels([1e-9, 2], kind="log") == ["1e-8", "1e-6", "0.0001", "0.01", "1"]
    assert labels([0, 7300], unit="seconds") == ["0 s", "30 min", "1 h", "1 h 30 min", "2 h"]
    assert len(labels([-1.7e308, 1.7e308])) == 3
    thinned = "{earlier: {y: [4], count: [2]}, means: {x: [2], y: [1], count: [2]}}"
    assert evaluate(tab, "charts/statistics", f"m.smoothed({thinned}, 0.5).y") == pytest.approx([(4 * 3 + 1 * 12) / 15])
    assert evaluate(tab, "charts/statistics", "m.withoutOutliers([...Array(30).keys(), 45, 500]).at(-1)") == 45
    uneven = "[{x: [0, 4], y: [0, 4]}, {x: [0, 2, 6], y: [2, 4, 9]}]"
    assert evaluate(tab, "charts/statistics", f"m.meanAndSpread({uneven})") == {
        "x": [0, 2, 6],
        "y": [1, 3, 9],
        "spread": pytest.approx([2**0.5, 2**0.5, 0]),
        "seeds": [2, 2, 1],
    }
    waits = "[[10, 2, false], [120, 2, false], [120, 2, true], [120, 64, false], [9000, 2, false]]"
    assert evaluate(tab, "core/polling", f"{waits}.map(each => m.waitAfter(...each))") == [
        2000,
        10_000,
        2000,
        2000,
        30_000,
    ]
    cells = json.dumps([[-1.5, " =1", "@x", 'a,"b"', "a;=b", None, [1]]])
    assert evaluate(tab, "core/files", f"m.csvOf({cells})") == '-1.5,\' =1,\'@x,"a,""b""","a;=b",,[1]\n'
    assert evaluate(tab, "core/format", "[59.6, 3599.9, 90000].map(m.duration)") == ["1 min", "60 min", "1 d 1 h"]
