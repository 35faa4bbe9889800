import contextlib

import pytest

from tests.support.browser import Tab, chromium
from tests.support.dashboard import Dashboard


@pytest.fixture
def serve(harness):
    """Starts dashboards on the `harness` fixture's home."""
    with contextlib.ExitStack() as stack:
        yield lambda *options, **keys: stack.enter_context(contextlib.closing(Dashboard(harness, *options, **keys)))


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """A test names this after `serve`, so that its tabs close before their server does."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **keys: stack.enter_context(contextlib.closing(Tab(browser, *arguments, **keys)))
