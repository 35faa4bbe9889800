"""The last lines of a log, which are read from its end and must be those that a full read ends with."""

import io
import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.cli.main import cli
from harness.compat.determined.experimental._trial import Trial
from harness.scheduler.searches.decisions import create_trial
from harness.service.queries.logs import splitting
from harness.service.queries.logs.reader import LogReader

PIECES = [b"\n", b"\n", b"\r\n", b"\n[rank 1] ", b"\r50%", b" ", b'",', b"hush-hush-1", b"x" * 30, b"\xff", b"\xc3\xa9"]


@pytest.fixture
def logs(lab, monkeypatch):
    """Return the empty logs of two trials with two attempts each, in the order in which they are printed."""
    searcher = {"name": "random", "max_trials": 2}
    lab.submit(searcher=searcher, environment={"environment_variables": ["HF_TOKEN=hush-hush-1"]})
    lab.store.execute("UPDATE experiments SET state = 'PAUSED'")
    monkeypatch.setenv("HARNESS_HOME", str(lab.store.home.root))
    paths = []
    for trial_id in (1, 2):
        if not lab.store.find_trial(trial_id):
            create_trial(lab.store, lab.store.experiment(1), trial_id - 1)
        for attempt in (1, 2):
            lab.store.add_attempt(trial_id, attempt, executor="local", slots=[], storage="", is_running=False)
            (folder := lab.store.home.attempt(1, trial_id, attempt)).path.mkdir(parents=True)
            folder.log.touch()
            paths.append(folder.log)
    yield paths
    lab.store.execute("UPDATE attempts SET is_running = 0")


@pytest.fixture
def sizes_read(monkeypatch):
    """Return a list that gets the size of every read from a log's file."""
    sizes, real_open = [], Path.open

    class CountedFile(io.FileIO):
        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    def counting_open(path, mode="r", *args, **kwargs):
        is_counted = (path.name, mode) == ("log.txt", "rb")
        return io.BufferedReader(CountedFile(path)) if is_counted else real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", counting_open)
    return sizes


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def printed(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_the_last_lines_and_those_that_follow_are_the_full_reads(lab, logs, monkeypatch):
    monkeypatch.setattr(splitting, "_LONGEST_LINE", 48)
    monkeypatch.setattr(splitting, "_SHORTEST_STRETCH", 20)
    filters = [lambda line: True, lambda line: line.rank == 1, lambda line: "50%" in line.text]

    def noise(draw):
        return b"".join(draw.choices(PIECES, k=draw.choice([0, 1, 5, 80])))

    for seed in range(300):
        draw = random.Random(seed)
        for path in logs:
            path.write_bytes(noise(draw))
        lab.store.execute("UPDATE attempts SET is_running = ? AND number = 2", draw.random() < 0.7)
        trial_id, count, is_wanted = draw.choice([None, 1]), draw.choice([0, 1, 2, 7, 30, 999]), draw.choice(filters)
        whole, tail = LogReader(lab.store, 1, trial_id), LogReader(lab.store, 1, trial_id)
        lines = list(filter(is_wanted, whole.new_lines()))
        assert tail.last_lines(count, is_wanted) == lines[max(len(lines) - count, 0) :], seed
        for is_running in (True, False):
            for path in logs[1::2]:
                append(path, noise(draw))
            lab.store.execute("UPDATE attempts SET is_running = is_running AND ?", is_running)
            assert list(tail.new_lines()) == list(whole.new_lines()), seed


def test_a_line_that_is_written_during_the_read_comes_once(lab, logs):
    lab.store.execute("UPDATE attempts SET is_running = number = 2")
    logs[1].write_bytes(b"one\ntw")
    reader = LogReader(lab.store, 1, 1)
    last = reader.last_lines(5, lambda line: append(logs[1], b"o\nthree\n") or True)
    assert [[line.text for line in lines] for lines in (last, reader.new_lines())] == [["one"], ["two", "three"]]


def test_a_tail_reads_only_the_end_of_long_logs(logs, sizes_read):
    for path in logs:
        path.write_text("".join(f"[rank {number % 2}] {number} hush-hush-1\n" for number in range(100_000)))
    last = [f"[rank 0] {number} ********\n" for number in (99_994, 99_996, 99_998)]
    wanted = "--tail", 3, "--rank-id", 0
    assert printed("trial", "logs", 1, *wanted, "--follow") == "".join(last)
    assert printed("experiment", "logs", 1, *wanted, "--head", 1) == f"[trial 2] {last[0]}"
    assert [f"{line['text']}\n" for line in json.loads(printed("trial", "logs", 2, *wanted, "--json"))] == last
    assert list(Trial(1).logs(tail=3, rank_ids=[0])) == last
    assert 0 < sum(sizes_read) < 4 * 100_000 < logs[0].stat().st_size / 5
