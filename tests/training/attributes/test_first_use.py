"""Which attributes count as loaded on first use from a setting."""

import functools

import pytest

from harness.training.attributes.first_use import read_on_first_use


class Holder:
    def load(self, index):
        if self.table is None:
            self.table = read(self.path)
        if not self.is_read:
            self.read_all()
        if index not in self.cache:
            self.cache[index] = read(self.settings["path"])
        if self.early is not None:
            return
        self.early = read(self.path)

    def load_indirectly(self):
        settings = self.settings
        file = settings["path"]
        if self.by_a_local is None:
            self.by_a_local = read(file)
        if self.by_a_function is None:
            self.by_a_function = read_from(self.settings)
        if self.by_a_class is None:
            self.by_a_class = Table(self.settings)

    def read_all(self):
        self.rows, self.is_read = read(self.path), True

    @functools.cached_property
    def cached(self):
        return read(self.path)

    def train(self, loss, mask):
        if self.average is None:
            self.average = loss
        else:
            self.average = read(self.path, self.average)
        if self.best is None or loss < self.best:
            self.best = read(self.path, loss)
        if self.queue is not None:
            self.queue.append(read(self.path))
        if mask is None:
            mask = read(self.path)
            self.misses += 1
        scaled = read(self.path, loss)
        doubled = 2 * scaled
        if self.first is None:
            self.first = doubled
        if self.copy is None:
            self.copy = Average(self.settings)


class Table:
    def __init__(self, settings):
        self.rows = read_from(settings)


class Average:
    def __init__(self, settings):
        self.decay = settings["decay"]

    def save(self, path):
        read(path)


@functools.cache
def read_from(settings):
    return read(settings["path"]) or read_from(settings)


def read(*_):
    return []


@pytest.mark.parametrize("attribute", ["table", "rows", "is_read", "cache", "early", "cached"])
def test_what_is_filled_on_a_miss_names_its_setting(attribute):
    assert "path" in read_on_first_use(Holder, attribute)


@pytest.mark.parametrize("attribute", ["by_a_local", "by_a_function", "by_a_class"])
def test_a_setting_is_found_behind_locals_and_helpers(attribute):
    assert "path" in read_on_first_use(Holder, attribute)


@pytest.mark.parametrize("attribute", ["average", "best", "queue", "misses", "first", "copy"])
def test_state_that_is_made_beside_a_setting_does_not(attribute):
    assert "path" not in read_on_first_use(Holder, attribute)
