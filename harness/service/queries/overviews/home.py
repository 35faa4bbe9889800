"""The state of the home as a whole, which is cheap enough to ask for every second."""

from typing_extensions import TypedDict

import harness
from harness.executors.local.slots import core_count
from harness.scheduler.daemon import has_a_scheduler
from harness.store.store import Store


class HomeStatus(TypedDict):
    release: str
    home: str
    version: str  # It changes whenever an experiment does, or an attempt begins.
    cores: int
    running_trials: int
    needs_a_scheduler: bool  # There is work and no scheduler, as after a reboot.


def status(store: Store) -> HomeStatus:
    return HomeStatus(
        release=harness.__version__,
        home=str(store.home.root),
        version=store.version_of_the_experiments(),
        cores=core_count(),
        running_trials=len(store.running_attempts()),
        needs_a_scheduler=store.has_work() and not has_a_scheduler(store.home),
    )
