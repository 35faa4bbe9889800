"""What is wrong with an experiment file, and where."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.errors import InputError

KeyPath = tuple[str | int, ...]
Finding = tuple[KeyPath, str]  # a problem whose location is yet to be looked up

_MOST_SHOWN = 100


@dataclass(frozen=True)
class SourceLocation:
    """A line of a file, or a command-line option when there is no line."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True)
class Problem:
    place: SourceLocation
    path: KeyPath
    message: str

    @property
    def key(self) -> str:
        return dotted(self.path)

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.place), self.key, self.message)))


class ConfigError(InputError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = sorted(problems, key=lambda p: (p.place.line is None, p.place.line or 0))
        lines = [str(problem) for problem in self.problems[:_MOST_SHOWN]]
        if len(problems) > _MOST_SHOWN:
            lines.append(f"and {len(problems) - _MOST_SHOWN} more")
        super().__init__("\n".join(lines))


def dotted(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in path)
    return "".join(steps).removeprefix(".")


def shortened(text: str) -> str:
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:70])
    return visible if len(text) <= 70 else visible + "..."
