"""Guesses which files a trial's code may open, from the names that the code and the config mention."""

import codecs
import fnmatch
import json
import re
from pathlib import Path, PurePosixPath

from harness.config.experiment import ExperimentConfig
from harness.snapshots.code_folder import is_source
from harness.snapshots.snapshot import SnapshotFolder

_WORD = re.compile(r"[\w.*-]+")
_ABSOLUTE_PATH = re.compile(r"""(?<=[\s"'=])(?:~|\$HOME|\$\{HOME\})?/(?!dev/|proc/|sys/)[\w./-]{1,1000}""")
_PATTERN = re.compile(r"[\w.-]*\*[\w*-]*\.\w+|\w[\w.-]*[._-]\*")  # `*.json` or `shard-*`, but not `a*b`
_VARIABLE = re.compile(r"""["']([A-Z]\w+)\\?["']|(?:\$\{?|env:)([A-Za-z]\w+)""")
_LARGEST_SEARCHED = 1 << 20


def text_of(file: Path) -> str:
    """Return any file's text for searching. Without its null bytes, ASCII is found in every wider encoding too."""
    raw = file.read_bytes()
    text = raw.replace(b"\0", b"").decode(errors="replace")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # a config may be UTF-16, and its secrets not ASCII
        text += raw.decode("utf-16", "replace")
    return text


def imports_in(text: str) -> set[str]:
    """Return the top-level modules that Python source imports."""
    statements = re.findall(r"(?m)(?:^|;)\s*(?:from\s+(\w+)|import\s+([\w., ]+))", text)
    return {name for first, names in statements for name in re.findall(r"(?:^|,)\s*(\w+)", first or names)}


def imported_sources(snapshot: SnapshotFolder, config: ExperimentConfig) -> set[str]:
    """Return the sources that the config leads to by their names, through any small files. A package counts whole."""
    unread = {name for name, size in snapshot.file_sizes().items() if is_source(name) or size <= _LARGEST_SEARCHED}
    reached, words = set[str](), set(re.findall(r"\w+", _config_text(config)))
    while found := {name for name in unread - reached if _may_be_named(name, words)}:
        reached |= found
        words.update(*(re.findall(r"\w+", text_of(snapshot.code / name)) for name in found))
    return set(filter(is_source, reached))


def _may_be_named(name: str, words: set[str]) -> bool:
    path = PurePosixPath(name)
    is_in_a_named_package = is_source(name) and not words.isdisjoint(path.parts[:-1])
    return is_in_a_named_package or (not name.startswith(".") and words.issuperset(re.findall(r"\w+", path.stem)))


def _config_text(config: ExperimentConfig) -> str:
    return json.dumps([config.entrypoint, config.hyperparameters, config.data], ensure_ascii=False)


class Mentions:
    """The words in the sources and the config, and in the small files that those name."""

    def __init__(self, snapshot: SnapshotFolder, config: ExperimentConfig) -> None:
        self._words: set[str] = set()
        self._patterns: set[str] = set()
        self._texts: list[str] = []
        self._config = config
        self._add(_config_text(config))
        unread = {name for name, size in snapshot.file_sizes().items() if size <= _LARGEST_SEARCHED}
        while found := {name for name in unread if is_source(name) or self.names(name)}:
            unread -= found
            for name in found:
                self._add(text_of(snapshot.code / name))

    def _add(self, text: str) -> None:
        words = set(_WORD.findall(text))
        self._words |= words
        self._texts.append(text)
        self._patterns |= {word for word in words if "*" in word and _PATTERN.fullmatch(word)}

    def absolute_paths(self) -> set[str]:
        variables = json.dumps(self._config.as_dict()["environment"])
        return {path for text in (*self._texts, variables) for path in _ABSOLUTE_PATH.findall(text)}

    def variables(self) -> set[str]:
        """Return what may be the names of environment variables: quoted words in capitals, and those after a `$`."""
        return {quoted or expanded for text in self._texts for quoted, expanded in _VARIABLE.findall(text)}

    def imports(self) -> set[str]:
        """Return the top-level modules that the entrypoint and the code import."""
        entered = re.findall(r"^\w+(?=[\w.]*:)|(?<=-m )\w+", str(self._config.entrypoint))
        return set(entered).union(*map(imports_in, self._texts))

    def names(self, name: str) -> bool:
        """Return whether the file's own name is mentioned, or a pattern for it such as `*.json`."""
        own = PurePosixPath(name).name
        is_spelt_out = "." in own and self._words.issuperset(_WORD.findall(own))  # `log` may be any word
        return is_spelt_out or any(fnmatch.fnmatchcase(own, pattern) for pattern in self._patterns)

    def has_all(self, *words: str) -> bool:
        return self._words.issuperset(words)

    def may_lead_to(self, name: str) -> bool:
        """Return whether the file's name, stem or one of its folders is mentioned, so code could build its path."""
        path = PurePosixPath(name)
        return self.names(name) or not self._words.isdisjoint((path.stem, *path.parts[:-1]))
