"""A log that is read backwards, a page at a time."""

import random

import pytest

from harness.service.queries.logs import pages as log_pages
from harness.service.queries.logs.pages import Cursor, LogQuery, log_page
from harness.service.queries.logs.reader import LogReader


@pytest.fixture
def write_log(lab):
    lab.submit(environment={"environment_variables": ["HF_TOKEN=hush-hush-1"]})

    def write(attempt, content, is_running=False):
        if not lab.store.find_attempt(1, attempt):
            lab.store.add_attempt(1, attempt, executor="local", slots=[], storage="", is_running=is_running)
        (folder := lab.store.home.attempt(1, 1, attempt)).path.mkdir(parents=True, exist_ok=True)
        with folder.log.open("ab") as log:
            log.write(content)

    yield write
    lab.store.execute("UPDATE attempts SET is_running = 0")


def cursor(text):
    return Cursor(*map(int, text.split("-")))


def texts(page):
    return [line["text"] for line in page["lines"]]


def all_lines(store, most, **filters):
    pages = [log_page(store, 1, LogQuery(most, **filters))]
    while pages[-1]["older"]:
        pages.append(log_page(store, 1, LogQuery(most, before=cursor(pages[-1]["older"]), **filters)))
    return [text for page in reversed(pages) for text in texts(page)], len(pages)


def test_the_pages_together_have_each_line_once(lab, write_log):
    draw = random.Random(0)
    lines = [f"{number} {'é' * draw.choice([0, 3, 50, 20_000])}" if number % 7 else "" for number in range(200)]
    for attempt, own in enumerate((lines[:90], [], lines[90:]), start=1):
        write_log(attempt, "".join(f"{line}\n" for line in own).encode())
    for most in (1, 7, 1000):
        assert all_lines(lab.store, most)[0] == lines


def test_a_search_ends_its_page_early_and_goes_on_where_it_stopped(lab, write_log, monkeypatch):
    monkeypatch.setattr(log_pages, "_MOST_BYTES_SEARCHED", 1000)
    write_log(
        1,
        b"[rank 1] a \x1b[31mNee\x1b[0mdle\n[rank 0] needle\n" + b"[rank 1] hay\n" * 1000 + b"NEEDLE token=hush-hush-1",
    )
    found, pages = all_lines(lab.store, 50, search="needle")
    assert (found, pages > 10) == (["a Needle", "needle", "NEEDLE token=********"], True)
    assert all_lines(lab.store, 50, search="needle", rank=1)[0] == ["a Needle"]
    assert all_lines(lab.store, 50, search="hush")[0] == []


def test_following_gives_only_what_is_new_and_a_bar_as_it_stands(lab, write_log):
    write_log(1, b"one\n" + b"\r10%" * 40_000 + b"\r20%", is_running=True)
    page = log_page(lab.store, 1, LogQuery(2))
    assert (texts(page), page["unfinished"]["text"]) == (["one"], "20%")
    write_log(1, b"\r100%\ntwo\n")
    later = log_page(lab.store, 1, LogQuery(9, after=cursor(page["newer"])))
    assert (texts(later), later["unfinished"], later["older"]) == (["100%", "two"], None, None)
    write_log(1, b"3\n4\n5\n")
    behind = log_page(lab.store, 1, LogQuery(2, after=cursor(later["newer"])))
    assert (texts(behind), behind["older"] is not None) == (["4", "5"], True)


def test_a_secret_is_hidden_wherever_a_long_line_is_cut(lab, write_log):
    write_log(1, b"hush-hush-1 " * 30_000 + b"\n")
    for pieces in (all_lines(lab.store, 9)[0], [line.text for line in LogReader(lab.store, 1).new_lines()]):
        assert (len(pieces) > 4, "".join(pieces)) == (True, "******** " * 30_000)
