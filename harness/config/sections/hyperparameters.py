"""The `hyperparameters` section: constants, ranges, and mappings of those to any depth."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from harness.config.problems import KeyPath
from harness.config.sections.base import PositiveCount, Section, whole_number

_Integer = Annotated[int, BeforeValidator(whole_number)]


class Const(Section):
    """One fixed value. It is needed only for a mapping that has a `type` key of its own."""

    type: Literal["const"]
    val: Any


class Categorical(Section):
    """One of several values."""

    type: Literal["categorical"]
    vals: list[Any] = Field(min_length=1)


class _Range(Section):
    minval: FiniteFloat
    maxval: FiniteFloat
    count: PositiveCount | None = None

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.minval > self.maxval:
            raise ValueError(f"minval {self.minval} is above maxval {self.maxval}. Swap them.")
        return self


class IntRange(_Range):
    """An integer from minval to maxval, both included."""

    type: Literal["int"]
    minval: _Integer
    maxval: _Integer


class DoubleRange(_Range):
    """A number from minval to maxval."""

    type: Literal["double"]


class LogRange(_Range):
    """`base` to a power from minval to maxval."""

    type: Literal["log"]
    base: FiniteFloat = Field(gt=0)

    @model_validator(mode="after")
    def _is_finite(self) -> Self:
        if max(bound * math.log(self.base) for bound in (self.minval, self.maxval)) > 700:
            raise ValueError(
                f"{self.base} to a power from {self.minval} to {self.maxval} is too large. "
                "The bounds are exponents: write -4 for 1e-4."
            )
        return self


Hyperparameter = Const | Categorical | IntRange | DoubleRange | LogRange

KINDS: dict[str, type[Hyperparameter]] = {
    "const": Const,
    "categorical": Categorical,
    "int": IntRange,
    "double": DoubleRange,
    "log": LogRange,
}


def is_a_group(raw: Any) -> bool:
    return isinstance(raw, dict) and "type" not in raw


def leaves(section: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path of each hyperparameter, and its value as it was written."""
    for name, raw in section.items():
        if is_a_group(raw):
            yield from leaves(raw, (*path, name))
        else:
            yield (*path, name), raw


def map_leaves(
    section: Mapping[str, Any], convert: Callable[[KeyPath, Hyperparameter], Any], path: KeyPath = ()
) -> dict[str, Any]:
    """Return a copy of a valid section with the same nesting and each hyperparameter converted."""
    converted = {}
    for name, raw in section.items():
        if is_a_group(raw):
            converted[name] = map_leaves(raw, convert, (*path, name))
        else:
            typed = raw if isinstance(raw, dict) else {"type": "const", "val": raw}
            converted[name] = convert((*path, name), KINDS[typed["type"]].model_validate(typed))
    return converted


def ranges(section: Mapping[str, Any]) -> dict[KeyPath, Hyperparameter]:
    """Return the hyperparameters of a valid section that are not constants."""
    found: dict[KeyPath, Hyperparameter] = {}
    map_leaves(section, found.setdefault)
    return {path: leaf for path, leaf in found.items() if not isinstance(leaf, Const)}


def value_at(hparams: Any, path: KeyPath) -> Any:
    for step in path:
        hparams = hparams[step]
    return hparams


def as_constants(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Return the section that gives every trial just these values."""

    def constant(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return as_constants(value) if is_a_group(value) else {"type": "const", "val": value}

    return {name: constant(value) for name, value in hparams.items()}
