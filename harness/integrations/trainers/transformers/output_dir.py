"""Moves a Trainer's `output_dir` where trials would otherwise use each other's files."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from harness.protocol.spec import AttemptSpec

_log = logging.getLogger("harness")


def keep_apart(args: Any, spec: AttemptSpec) -> None:
    """Give each trial of a search or a fork an `output_dir` of its own."""
    own_name = f"trial-{spec.trial_id}"
    is_shared = (spec.config.searcher.is_a_search or spec.branch) and not _is_within(args.output_dir, spec.code)
    if is_shared and Path(args.output_dir).name != own_name:
        _move(args, Path(args.output_dir, own_name), "The trials share the script's output_dir")


def keep_out_of_tmp(args: Any, spec: AttemptSpec) -> None:
    """Stand in for a container's own `/tmp`. In the machine's, a script would resume another experiment's training."""
    is_temporary = any(_is_within(args.output_dir, folder) for folder in ("/tmp", tempfile.gettempdir()))
    if is_temporary and not _is_within(args.output_dir, spec.code):
        _move(args, spec.code / "tmp" / Path(args.output_dir).name, "Other experiments share the temporary folder")


def _is_within(path: str, folder: Path | str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def _move(args: Any, folder: Path, reason: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    args.output_dir = str(folder)
    _log.info("%s, so this trial writes to %s.", reason, folder)
