"""Reads YAML into plain values, and remembers the line of each."""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.config.problems import ConfigError, KeyPath, Problem, SourceLocation, dotted, shortened
from harness.config.secrets import may_hold_a_secret
from harness.config.yaml.scalars import Scalar, plain_scalar, tagged_scalar
from harness.errors import cause_of
from harness.text import HIDDEN

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 << 20

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_STANDARD_TAG = "tag:yaml.org,2002:"
_BEFORE_THE_VALUE = re.compile(r"^[ \u00a0]*(?:-[ \u00a0]+)*(?:[\w.-]+:[ \u00a0]+)?", re.MULTILINE)
_Entries = dict[str, tuple[yaml.Node, yaml.Node]]  # the nodes of each key and its value
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Document:
    value: Any
    locations: dict[KeyPath, SourceLocation]
    problems: list[Problem] = field(default_factory=list)  # those that did not stop the reading
    notices: list[str] = field(default_factory=list)
    ignored: dict[str, Any] = field(default_factory=dict)  # Determined's keys that do nothing here, by dotted name

    def add_problem(self, path: KeyPath, message: str) -> None:
        self.problems.append(Problem(self.location_of(path), path, message))

    def location_of(self, path: KeyPath) -> SourceLocation:
        """Return where `path` is written, or else the closest section around it."""
        while path not in self.locations:
            path = path[:-1]
        return self.locations[path]


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """Leave the check to `read_text`, because PyYAML's error would have no line number."""


def read_text(path: Path) -> str:
    """Return the text of a YAML file in UTF-8, or in UTF-16 with a byte-order mark."""

    def refuse(message: str, line: int | None = None) -> ConfigError:
        return ConfigError([Problem(SourceLocation(str(path), line), (), message)])

    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise refuse("is larger than the limit of 1 MiB. Keep bulk data in a file that the trial opens.")
        text = _Decoder(raw).buffer.removesuffix("\0")  # PyYAML ends its buffer with a null
    except OSError as error:
        raise refuse(f"cannot be read: {cause_of(error)}. Give the path of an experiment's YAML.") from None
    except yaml.reader.ReaderError as error:
        message = f"byte 0x{error.character:02x} is not valid {error.encoding.upper()}. Save the file as UTF-8."
        raise refuse(message, raw.count(b"\n", 0, error.position) + 1) from None
    if "\0" in text:
        raise refuse("holds null bytes: it is binary, UTF-32, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    text = re.sub("\r+\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")  # DOS's end-of-file character
    if control := _Decoder.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise refuse(f"holds the control character {control[0]!a}. Remove it.", line)
    # Text pasted from a web page has no-break spaces, which YAML would take for part of the key.
    return _BEFORE_THE_VALUE.sub(lambda start: start[0].replace("\u00a0", " "), text)


def read_yaml(text: str, source: str) -> Document:
    try:
        return _Loader(text, source).read()
    except yaml.YAMLError as error:
        raise ConfigError([_syntax_problem(error, text, source)]) from None
    except RecursionError:  # a chain of hundreds of merges
        raise ConfigError([Problem(SourceLocation(source), (), _TOO_DEEP)]) from None


class _Loader(_SafeLoader, yaml.composer.Composer):  # type: ignore[misc]
    """Adds YAML 1.2 scalars, line numbers, duplicate keys and limits to PyYAML's loader.

    It uses the composer that is written in Python, because the one in C cannot be extended.
    """

    def __init__(self, text: str, source: str) -> None:
        _SafeLoader.__init__(self, text)
        self.anchors: dict[str, yaml.Node] = {}
        self._source = source
        self._path: KeyPath = ()  # of the node that is being composed
        self._locations: dict[KeyPath, SourceLocation] = {(): SourceLocation(source, 1)}
        self._problems: dict[tuple[int, str], Problem] = {}
        self._values = self._characters = 0

    def read(self) -> Document:
        value = None
        while yaml.composer.Composer.check_node(self):
            start, root, _end = self.get_event(), self.compose_node(None, None), self.get_event()
            if value is None:
                value = self._construct(root, (), written_at=root)
            elif not isinstance(root, yaml.ScalarNode) or self._scalar(root, ()) is not None:
                self._note(start, (), "a second document starts here. Keep one per file.")
        return Document(value, self._locations, list(self._problems.values()))

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Compose one node. `index` is its position in a list, the node of its key, or None if it is a key."""
        event, parent_path = self.peek_event(), self._path
        if index is not None:
            self._path += (index if isinstance(index, int) else index.value,)
        content = self._anchored(event) if isinstance(event, yaml.AliasEvent) else event
        if isinstance(content, yaml.CollectionStartEvent | yaml.CollectionNode):
            if parent is not None and index is None:
                message = "a key must be text, not a list or a mapping. Quote a value that starts with { or [."
                raise self._fatal(event, self._path, message)
            self._check_depth(event, self._path)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again, and PyYAML does not
        node: yaml.Node = super().compose_node(parent, index)
        node.tag = content.tag  # as it was written, since PyYAML has filled in one by the rules of YAML 1.1
        self._path = parent_path
        node = copy.copy(node)  # so that an alias has a line of its own
        node.start_mark = event.start_mark
        return node

    def _anchored(self, alias: Any) -> yaml.Node:
        node = self.anchors.get(alias.anchor)
        if node is None or node.end_mark is None:
            name = _as_shown(alias.anchor, self._path)
            message = f"*{name} refers to no finished &{name} above it. Define that first, or quote the text."
            raise self._fatal(alias, self._path, message)
        return node

    def _construct(self, node: yaml.Node, path: KeyPath, written_at: yaml.Node) -> Any:
        """Return a node's plain value, with a copy for each alias, and record where each part is written."""
        self._locations[path] = self._location(written_at)
        self._count(node, path)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, path)
        self._check_depth(written_at, path)  # again, because aliases can nest deeper than the text does
        if node.tag not in (None, "!", _STANDARD_TAG + "map", _STANDARD_TAG + "seq"):
            self._refuse_tag(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._construct(item, (*path, index), item) for index, item in enumerate(node.value)]
        entries = self._entries(node, path)
        return {name: self._construct(item, (*path, name), key) for name, (key, item) in entries.items()}

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Scalar:
        if node.tag in (None, "!"):
            return node.value if node.style or node.tag else plain_scalar(node.value)
        try:
            return tagged_scalar(node.value, node.tag.removeprefix(_STANDARD_TAG))
        except ValueError:
            self._refuse_tag(node, path)
            return plain_scalar(node.value)

    def _entries(self, mapping: yaml.Node, path: KeyPath) -> _Entries:
        """Return a mapping's entries, with those that `<<` merges into it."""
        own: _Entries = {}
        merged: _Entries = {}
        for key, value in mapping.value:
            self._count(key, path)
            self._scalar(key, path)  # only to check its tag
            name = key.value  # configs travel as JSON, so a key is the text that was written, even `0` or `true`
            if name == "<<" and not key.style:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._count(other, path)
                    if not isinstance(other, yaml.MappingNode):
                        self._note(key, (*path, name), "merges only mappings, as in `<<: *defaults`.")
                        continue
                    for other_name, entry in self._entries(other, path).items():
                        merged.setdefault(other_name, entry)
            elif name in own:
                first = self._location(own[name][0])
                self._note(key, (*path, name), f"duplicate key, first given on line {first.line}. Keep one.")
            else:
                own[name] = key, value
        return merged | own

    def _check_depth(self, at: Any, path: KeyPath) -> None:
        if len(path) >= MAX_DEPTH:
            raise self._fatal(at, path[:1], _TOO_DEEP)

    def _count(self, node: yaml.Node, path: KeyPath) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            message = (
                f"with aliases expanded, the file passes the limit of {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS >> 20} MiB of text. Keep bulk data in a file that the trial opens."
            )
            raise self._fatal(node, path[:1], message)

    def _refuse_tag(self, node: yaml.Node, path: KeyPath) -> None:
        tag = _as_shown(node.tag.replace(_STANDARD_TAG, "!!"), path)
        self._note(node, path, f"cannot be read as {tag}. Remove the tag and write a plain value.")

    def _note(self, at: Any, path: KeyPath, message: str) -> None:
        """Record a problem at a node or an event, once however many aliases lead to it."""
        self._problems.setdefault((at.end_mark.index, message), Problem(self._location(at), path, message))

    def _fatal(self, at: Any, path: KeyPath, message: str) -> ConfigError:
        self._note(at, path, message)
        return ConfigError(list(self._problems.values()))

    def _location(self, at: Any) -> SourceLocation:
        return SourceLocation(self._source, at.start_mark.line + 1)


def _as_shown(text: str, path: KeyPath) -> str:
    """Return an alias or a tag for a message, hidden if it may be an unquoted password that begins with * or !."""
    return HIDDEN if may_hold_a_secret(dotted(path)) else shortened(text)


def _syntax_problem(error: yaml.YAMLError, text: str, source: str) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return Problem(SourceLocation(source), (), f"not valid YAML: {' '.join(str(error).split())}")
    lines = text.removesuffix("\n").split("\n")
    index = min(error.problem_mark.line, len(lines) - 1)
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may meet its own limit first
        return Problem(SourceLocation(source, index + 1), (), _TOO_DEEP)
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != index:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if lines[index].lstrip(" ").startswith("\t"):
        fix = "Indent with spaces, not tabs."
    elif lines[index].startswith("```"):
        fix = "Remove the Markdown fence."
    elif "escape" in message or "hexdecimal" in message:  # libyaml's spelling
        fix = "Put text with backslashes in single quotes."
    else:
        fix = "Check the indentation, and quote text that holds `: ` or brackets."
    return Problem(SourceLocation(source, index + 1), (), f"{message}. {fix}")
