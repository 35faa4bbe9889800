"""Which files a trial's code may open, judged by the names that stand in it."""

import fnmatch
import json
import re
from pathlib import Path, PurePosixPath

from harness.config.experiment import ExperimentConfig
from harness.scheduler.code.folder import is_source
from harness.scheduler.code.snapshot import SnapshotFolder

_WORD = re.compile(r"[\w.*-]+")
_ABSOLUTE_PATH = re.compile(r"""(?<=[\s"'=])/(?!dev/|proc/|sys/)[\w./-]{1,1000}""")
_LARGEST_SEARCHED = 1 << 20


def text_of(file: Path) -> str:
    """Return the file's ASCII, which is also found in UTF-16 once the null bytes are gone."""
    return file.read_bytes().replace(b"\0", b"").decode(errors="replace")


class Mentions:
    """The words in the sources and the config, and in the small files that those name."""

    def __init__(self, snapshot: SnapshotFolder, config: ExperimentConfig) -> None:
        self._words: set[str] = set()
        self._patterns: set[str] = set()
        self.absolute_paths: set[str] = set()
        self._add(json.dumps([config.entrypoint, config.hyperparameters, config.data], ensure_ascii=False))
        files = {name: snapshot.code / name for name in snapshot.copied() if (snapshot.code / name).is_file()}
        unread = {name for name, file in files.items() if file.stat().st_size <= _LARGEST_SEARCHED}
        while found := {name for name in unread if is_source(name) or self.names(name)}:
            unread -= found
            for name in found:
                self._add(text_of(snapshot.code / name))

    def _add(self, text: str) -> None:
        words = set(_WORD.findall(text))
        self._words |= words
        self.absolute_paths.update(_ABSOLUTE_PATH.findall(text))
        self._patterns |= {word for word in words if re.fullmatch(r"[\w.-]*\*[\w*-]*\.\w+", word)}

    def names(self, name: str) -> bool:
        """Return whether the file's own name stands there, or a pattern for it such as `*.json`."""
        own = PurePosixPath(name).name
        is_spelt_out = "." in own and self._words.issuperset(_WORD.findall(own))  # `log` may be any word
        return is_spelt_out or any(fnmatch.fnmatchcase(own, pattern) for pattern in self._patterns)

    def may_lead_to(self, name: str) -> bool:
        """Return whether its name, its stem or one of its folders stands there, from which code can make a path."""
        path = PurePosixPath(name)
        return self.names(name) or not self._words.isdisjoint((path.stem, *path.parts[:-1]))
