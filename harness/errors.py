"""Errors whose message is the whole story, so they are shown without a traceback."""

import difflib
from collections.abc import Iterable


class HarnessError(Exception):
    """Something could not be done. The message names the thing, the cause and the fix."""

    exit_code = 1


class InputError(HarnessError):
    """A file or argument is wrong, and nothing was changed."""

    exit_code = 2


class NotFound(InputError):
    """There is nothing with that id."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that `word` is most likely a misspelling of."""
    matches = difflib.get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def cause_of(error: OSError) -> str:
    return error.strerror or str(error)
