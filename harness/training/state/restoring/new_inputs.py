"""How the settings that may decide a trial's data differ from those that its checkpoint was saved with."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from harness.checkpoint.format.lazy_tensor import leaves
from harness.checkpoint.format.manifest import Manifest
from harness.protocol.spec import AttemptSpec
from harness.text import are_alike

_OPTION = re.compile(r"([\w-]+)(?=(?:=|\s+)[\"']?([^\s\"'-][^\s\"']*))")  # as in `--table a.pt` and `table=a.pt`
_NUMBER = re.compile(r"[\d.eE+-]+")


@dataclass(frozen=True)
class NewInputs:
    may_validate_otherwise: bool = False
    # The new values of `data`, and the new texts among the hyperparameters and the command's options, each by its path.
    # A new number among the latter, such as a decay, is no reason to drop what was made with the old one.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def since(cls, manifest: Manifest | None, spec: AttemptSpec) -> Self:
        if manifest is None:
            return cls(may_validate_otherwise=True)
        keys, shown = ("data", "entrypoint"), spec.config.as_shown()
        before = [manifest.hyperparameters, *map(manifest.trial.config.get, keys)]
        now = [spec.config.secrets.hidden_in(spec.hparams), *map(shown.get, keys)]
        old, new = dict(_settings_in(*before)), dict(_settings_in(*now))
        changed = {path: new.get(path) for path in old | new if not are_alike(old.get(path), new.get(path))}
        is_another_split = spec.split_to_score not in (None, "validation")
        return cls(is_another_split or not are_alike(before, now), changed)

    def names_on(self, variables: Mapping[str, Any]) -> set[str]:
        """Return the keys of the new settings at every level, and the names of the variables that hold one's text."""
        keys = {key for path in self.settings for key in path.split("/")[1:]}
        texts = [text for value in self.settings.values() for text in _texts_of(value) if text]
        held = ((name, own) for name, value in variables.items() for own in _texts_of(value))
        return keys | {name for name, own in held if any(text in own for text in texts)}


def _texts_of(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) for item in items if isinstance(item, str | os.PathLike)]


def _settings_in(hparams: Any, data: Any, entrypoint: Any) -> Iterator[tuple[str, Any]]:
    yield from leaves(data or {}, "data")
    yield from ((path, value) for path, value in leaves(hparams, "hyperparameters") if isinstance(value, str))
    for option, value in _OPTION.findall(entrypoint if isinstance(entrypoint, str) else " ".join(entrypoint or ())):
        if not _NUMBER.fullmatch(value):
            yield f"entrypoint/{option.strip('-').replace('-', '_')}", value
