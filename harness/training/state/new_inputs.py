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
    # The new values of `data`, and the new texts among the hyperparameters and the command's options, each by its name.
    # A new number among the latter, such as a decay, is no reason to drop what was made with the old one.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def since(cls, manifest: Manifest | None, spec: AttemptSpec) -> Self:
        if manifest is None:
            return cls(may_validate_otherwise=True)
        keys, shown = ("data", "entrypoint"), spec.config.as_shown()
        before = [manifest.hyperparameters, *map(manifest.trial.config.get, keys)]
        now = [spec.config.secrets.hidden_in(spec.hparams), *map(shown.get, keys)]
        old = dict(_settings_in(*before))
        new = {path: value for path, value in _settings_in(*now) if not are_alike(old.get(path), value)}
        is_another_split = spec.split_to_score not in (None, "validation")
        by_name = {path.rpartition("/")[2]: value for path, value in new.items()}
        return cls(is_another_split or not are_alike(before, now), by_name)

    def names_on(self, attributes: Mapping[str, Any]) -> set[str]:
        """Return the names of the new settings, and of those of an object's attributes that hold one's text."""
        texts = [value for value in self.settings.values() if isinstance(value, str) and value]
        held = {name: str(value) for name, value in attributes.items() if isinstance(value, str | os.PathLike)}
        return {*self.settings, *(name for name, value in held.items() if any(text in value for text in texts))}


def _settings_in(hparams: Any, data: Any, entrypoint: Any) -> Iterator[tuple[str, Any]]:
    yield from leaves(data or {}, "data")
    yield from ((path, value) for path, value in leaves(hparams, "hyperparameters") if isinstance(value, str))
    for option, value in _OPTION.findall(entrypoint if isinstance(entrypoint, str) else " ".join(entrypoint or ())):
        if not _NUMBER.fullmatch(value):
            yield f"entrypoint/{option.strip('-').replace('-', '_')}", value
