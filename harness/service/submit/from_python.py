"""Creates an experiment for a Python caller."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.loading import config_from, load_config
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.service.connection import command
from harness.service.submit import submission

_log = logging.getLogger("harness")
_PathLike = str | os.PathLike[str]


def create_from(
    config: _PathLike | Mapping[str, Any],
    model_dir: _PathLike | None,
    overrides: Sequence[str] = (),
    includes: Iterable[_PathLike] = (),
) -> int:
    code = None if model_dir is None else Path(model_dir).expanduser()
    if isinstance(config, Mapping):
        loaded, path = config_from(config, overrides, _log.warning), (code or Path.cwd()) / "<dict>"
    else:
        path = Path(config).expanduser()
        loaded = load_config(path, overrides, _log.warning)
    submitted = submission.submission_of(loaded, path, code, InitialCheckpoint(), [Path(each) for each in includes])
    return command(submission.create, submitted)
