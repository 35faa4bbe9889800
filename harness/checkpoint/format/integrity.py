"""Checks a checkpoint's folder against its own checksums, without torch."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import xxhash

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format import script_folder
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.manifest import Chunk, FileEntry
from harness.checkpoint.format.rank_index import read_whole_manifest
from harness.errors import cause_of
from harness.system.files import has_appeared, uncached
from harness.text import one_line

_BLOCK_BYTES = 1 << 22


def is_committed(folder: Path) -> bool:
    """Return whether the folder has the file that is written last, and that lists the others."""
    return has_appeared(folder / MANIFEST_FILE) or script_folder.is_sealed(folder)


def fault_in(folder: Path, reads_everything: bool = True) -> str | None:
    """Return what is wrong with the checkpoint, if anything, on one line.

    Short of reading everything, it reads the files that were written to after the list of their checksums was. Once
    they have passed, as in a home that was copied, that list's time is moved past theirs. If reading everything finds
    damage that left no such trace, the list's time is moved back, so that every later look finds it too.
    """
    is_a_scripts = script_folder.is_sealed(folder)
    index = folder / (script_folder.CHECKSUMS_FILE if is_a_scripts else MANIFEST_FILE)
    try:
        if not uncached(index).parent.is_dir():
            return f"{folder} is gone"
        manifest = None if is_a_scripts else read_whole_manifest(folder)
        names = manifest.files if manifest else json.loads(index.read_bytes())
        written_at = index.stat().st_mtime_ns
        touched = {name for name in names if (folder / name).stat().st_mtime_ns > written_at}
        if manifest is None:
            fault = script_folder.fault_in(folder) if reads_everything or touched else None
        else:
            chunks: dict[str, list[Chunk]] = {name: [] for name in manifest.files}
            for tensor in manifest.tensors.values():
                for chunk in tensor.chunks:
                    chunks[chunk.file].append(chunk)
            faults = (
                fault_in_file(folder / name, entry, chunks[name], reads_everything or name in touched)
                for name, entry in manifest.files.items()
            )
            fault = next(filter(None, faults), None)
    except OSError as error:
        return one_line(f"{error.filename} cannot be read: {cause_of(error)}")
    except CheckpointError as error:
        return str(error)
    except (ValueError, TypeError):
        return f"{index} is no list of checksums"
    with contextlib.suppress(OSError):
        if fault is None and touched:
            os.utime(index)
    if fault is not None and reads_everything:
        remember_damage(index)
    return fault


def remember_damage(index: Path) -> None:
    """Move back the time of a checkpoint's list of checksums, so that even a quick look reads all of its files."""
    with contextlib.suppress(OSError):
        os.utime(index, ns=(index.stat().st_atime_ns, 0))


def fault_in_file(path: Path, entry: FileEntry, chunks: Iterable[Chunk], reads_it: bool = True) -> str | None:
    if (size := path.stat().st_size) != entry.size:
        return one_line(f"{path} has {size:,} bytes and should have {entry.size:,}")
    spans = {(0, entry.head_size, entry.head_xxh3), *((chunk.start, chunk.size, chunk.xxh3) for chunk in chunks)}
    with path.open("rb") as file:
        if reads_it and any(_checksum(file, start, length) != checksum for start, length, checksum in sorted(spans)):
            return one_line(f"{path} does not match its checksum")
    return None


def _checksum(file: BinaryIO, start: int, size: int) -> str:
    digest = xxhash.xxh3_64()
    file.seek(start)
    for done in range(0, size, _BLOCK_BYTES):
        digest.update(file.read(min(size - done, _BLOCK_BYTES)))
    return digest.hexdigest()
