"""Gives `load_trial` and the checkpoint tools a path for a checkpoint that may be on an object store."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.errors import CheckpointError, CheckpointNotFound
from harness.checkpoint.stores.remote import NotInStore, Remote, Runner, StoreUnreachable, is_url
from harness.checkpoint.stores.urls import checked_url, download_checkpoint
from harness.errors import HarnessError
from harness.protocol.spec import AttemptSpec
from harness.store.home import Home


@dataclass(frozen=True)
class LocalCopy:
    path: Path
    url: str | None = None  # where the files came from, if they were downloaded

    def with_url(self, text: str) -> str:
        """Return a message with the URL in place of the download's path, which means nothing to the user."""
        return text.replace(str(self.path), self.url) if self.url else text


@contextlib.contextmanager
def local_copy(location: str | os.PathLike[str]) -> Iterator[LocalCopy]:
    """Yield a path as it is, or a URL's download, which lasts for the block. The block's errors name the URL."""
    if not is_url(given := os.fspath(location)):
        yield LocalCopy(Path(given))
        return
    url = checked_url(given)
    with scratch_for_downloads() as scratch:
        copy = LocalCopy(_download(url, scratch), url)
        try:
            yield copy
        except HarnessError as error:
            error.args = (copy.with_url(str(error)),)
            raise


@contextlib.contextmanager
def scratch_for_downloads() -> Iterator[Path]:
    """Yield a folder that lasts for the block. It is in the home, since the temporary folder may be too small."""
    (downloads := Home.open().downloads).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as scratch:
        yield Path(scratch).resolve()


def runner_of(spec: AttemptSpec) -> Runner:
    """Return a runner with this process's variables beneath the experiment's, which may hold its credentials."""
    variables = {**os.environ, **spec.config.environment.variables(spec.on_gpu)}
    return Runner(environment=variables, patience=spec.config.checkpoint_storage.retry_seconds)


def _download(url: str, folder: Path) -> Path:
    spec = _last_attempt_that_used(url)
    runner, access = (runner_of(spec), spec.upload_to.access) if spec and spec.upload_to else (Runner(), {})
    try:
        return download_checkpoint(runner, Remote(url=url, access=access), folder)
    except NotInStore as error:
        raise CheckpointNotFound(f"{error}. Give a checkpoint's file or folder.") from None
    except StoreUnreachable as error:
        whose = f"of experiment {spec.experiment_id}" if spec else "in the environment"
        raise CheckpointError(f"{error}. Check the URL, the network and the credentials {whose}.") from None


def _last_attempt_that_used(url: str) -> AttemptSpec | None:
    """Find the experiment whose folder holds the URL. This may run on a cluster's node, so it opens no database."""
    found = []
    for file in Home.located().experiments.glob("*/trial-*/attempt-*/spec.json"):
        with contextlib.suppress(OSError, ValueError):  # Another experiment's deleted or damaged file is no obstacle.
            trials_folder = json.loads(file.read_bytes()).get("upload_to")
            if trials_folder and f"{url}/".startswith(f"{trials_folder['url'].rpartition('/')[0]}/"):
                found.append((file.stat().st_mtime, file))
    return AttemptSpec.read(max(found)[1]) if found else None
