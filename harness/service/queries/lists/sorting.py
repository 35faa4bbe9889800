"""Sorts by values that users have chosen, which may be missing, NaN, or of several types."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def sorted_by(items: Iterable[_Item], value_of: Callable[[_Item], Any], descends: bool) -> list[_Item]:
    """Numbers come before other values. None and NaN come last in either direction."""
    known, unknown = [], []
    for item in items:
        value = value_of(item)
        if value is None or value != value:
            unknown.append(item)
        elif isinstance(value, int | float):
            known.append(((0, value, ""), item))
        else:
            known.append(((1, 0, (value if isinstance(value, str) else json.dumps(value)).casefold()), item))
    return [*(item for _, item in sorted(known, key=lambda pair: pair[0], reverse=descends)), *unknown]
