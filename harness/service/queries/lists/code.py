"""The files of an experiment's code. Each is asked for by an id, so no caller can name a path."""

import os

import xxhash
from typing_extensions import TypedDict

from harness.errors import NotFound
from harness.records import Page
from harness.service.queries.provenance import checked_version
from harness.service.queries.views import Listing
from harness.snapshots.code_archive import text_for_sharing
from harness.snapshots.code_folder import is_source
from harness.store.store import Store


class CodeFile(TypedDict):
    id: str
    name: str


class CodeText(CodeFile):
    text: str | None  # A file that is private, large, a link or no text has none.


def _id_of(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(name))


def files(store: Store, experiment_id: int, version: int | None, search: str, page: Page) -> Listing[CodeFile]:
    """Return the files whose names have that text, with the sources first."""
    experiment = store.experiment(experiment_id)
    names = store.home.snapshot_of(experiment, checked_version(experiment, version)).digests()
    found = [name for name in names if search.casefold() in name.casefold()]
    entrypoint = str(experiment.config.entrypoint)
    found.sort(key=lambda name: (not is_source(name), name.removesuffix(".py") not in entrypoint, name))
    return Listing(items=[CodeFile(id=_id_of(name), name=name) for name in page.of(found)], total=len(found))


def text_of(store: Store, experiment_id: int, version: int | None, file_id: str) -> CodeText:
    experiment = store.experiment(experiment_id)
    snapshot = store.home.snapshot_of(experiment, checked_version(experiment, version))
    if (name := next((name for name in snapshot.digests() if _id_of(name) == file_id), None)) is None:
        raise NotFound(f"Experiment {experiment_id} has no file with the id {file_id!r}. Take one from its list.")
    text = text_for_sharing(snapshot, experiment.config, name)
    return CodeText(id=file_id, name=name, text=experiment.secrets.hidden_in(text))
