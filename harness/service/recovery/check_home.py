"""The check that every command begins with. It reads only two small files unless something has happened to the home."""

from collections.abc import Callable

from harness.service.recovery.identity import is_where_it_was
from harness.store.store import Store


def check_home(store: Store, say: Callable[[str], object]) -> None:
    if store.is_behind_its_folders() or not is_where_it_was(store.home):
        from harness.service.recovery.repair import repair  # A late import keeps commands quick in a sound home.

        repair(store, say)
