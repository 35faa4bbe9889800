"""What every attachment to a trainer needs: whether to attach at all, and a way to wrap the library's methods."""

import contextlib
import functools
import logging
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from harness.errors import HarnessError
from harness.integrations.attachment.endings import record_uncaught_errors
from harness.integrations.attachment.reporting.report_log import ReportLog
from harness.integrations.core.context import OPEN_CONTEXTS
from harness.protocol.attempt_folder import AttemptFolder

_log = logging.getLogger("harness")
_Release = tuple[int, ...]
_ABSENT = object()


def folder_to_attach_to(is_asked_for: bool = False) -> AttemptFolder | None:
    """Return the attempt's folder, unless something else already looks after this training."""
    if ReportLog.current is not None:  # It runs inside another loop, as a probe that evaluates a model may.
        return None
    if OPEN_CONTEXTS and not is_asked_for:
        _log.info("The script uses the Core API, so its trainer is left to report and save through that.")
        return None
    return AttemptFolder.of_this_process()


def check_support(
    folder: AttemptFolder,
    library: str,
    version: str,
    first: _Release,
    beyond: _Release,
    owner: object,
    names: Iterable[str],
) -> None:
    """Raise an error unless the release is in that range, and the owner has all the names that are relied on."""
    release = release_of(version)
    missing = [name for name in names if not _has(owner, name)]
    if first <= release < beyond and not missing:
        return
    wanted = f"{library}>={'.'.join(map(str, first))},<{'.'.join(map(str, beyond))}"
    if first <= release < beyond:
        fault, fix = f"it has no {missing[0]}", f"Upgrade trial-harness or install an earlier {library}"
    else:
        fault, fix = "that release is not supported", f"Run `pip install '{wanted}'`"
    record_uncaught_errors(folder)
    raise HarnessError(
        f"Cannot attach to {library} {version}: {fault}. {fix}. To run the script without metrics, checkpoints "
        "or resumes, set runtime.attach to false."
    )


def release_of(version: str) -> _Release:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _has(owner: object, name: str) -> bool:
    try:
        operator.attrgetter(name)(owner)
    except AttributeError:
        return False
    return True


def wrap_for_good(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Have the class's method call `wrapper` with the original function before its own arguments."""
    if (original := getattr(cls, name, None)) is None:  # `check_support` says so, if the script gets to training.
        return

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(cls, name, method)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another attribute for the length of the block."""
    own = vars(owner)
    before, own[name] = own.get(name, _ABSENT), value
    try:
        yield
    finally:
        if before is _ABSENT:
            own.pop(name, None)
        else:
            own[name] = before


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Have one object's method call `wrapper` with the original before its own arguments, during the block."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))
