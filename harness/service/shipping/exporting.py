"""Writes a checkpoint, or the average of several, in a format that other tools read."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from harness.checkpoint.stores.remote import is_url
from harness.errors import InputError
from harness.service.shipping.opening import checkpoint_files, open_copy

FORMATS = ("safetensors", "torch", "huggingface", "determined")
_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch"}


class Export(TypedDict):
    path: str
    format: str
    left_out: list[str]
    notes: list[str]


def export(
    location: str, out: str, format_name: str | None = None, model: str | None = None, trust_pickle: bool = False
) -> Export:
    return _write([location], out, format_name, model, trust_pickle)


def average(
    locations: Sequence[str],
    out: str,
    format_name: str | None = None,
    model: str | None = None,
    trust_pickle: bool = False,
) -> Export:
    if len(locations) < 2:
        raise InputError(f"An average takes two or more checkpoints, and then what to write. It got {len(locations)}.")
    return _write(locations, out, format_name, model, trust_pickle)


def _write(
    locations: Sequence[str], destination: str, format_name: str | None, model: str | None, trust_pickle: bool
) -> Export:
    out = _checked_destination(destination)
    format_name = _checked_format(format_name or _BY_SUFFIX.get(out.suffix), out, model)
    from harness.checkpoint.huggingface.writing import with_the_whole_adapter
    from harness.checkpoint.tools import average, export

    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(checkpoint_files(location)) for location in locations]
        checkpoints = [with_the_whole_adapter(open_copy(copy, trust_pickle)) for copy in copies]
        if any(each.path.is_dir() and out.resolve().is_relative_to(each.path) for each in checkpoints):
            raise InputError(f"{out} is inside the checkpoint, which is never modified. Choose a place outside it.")
        saved = average.average(checkpoints) if len(checkpoints) > 1 else checkpoints[0]
        left_out = export.export(saved, out, format_name, trust_pickle, model)
    notes = [functools.reduce(lambda text, copy: copy.with_url(text), copies, note) for note in saved.notes]
    return Export(path=str(out.resolve()), format=format_name, left_out=left_out, notes=list(dict.fromkeys(notes)))


def _checked_destination(destination: str) -> Path:
    if is_url(destination):
        raise InputError("OUT is a URL, and an export is written only to a disk. Give a path, and upload that.")
    if os.path.lexists(out := Path(destination).expanduser()):
        raise InputError(f"{out} already exists. Remove it, or choose another name.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist. Create it, or choose another.")
    return out


def _checked_format(format_name: str | None, out: Path, model: str | None) -> str:
    if format_name not in FORMATS:
        fault = f"There is no format {format_name!r}" if format_name else f"The name {out.name} does not tell a format"
        raise InputError(f"{fault}. Add --format {', '.join(FORMATS[:-1])} or {FORMATS[-1]}.")
    if model is not None and format_name != "huggingface":
        raise InputError(f"--model chooses for the format huggingface, and {format_name} has every model. Drop it.")
    return format_name
