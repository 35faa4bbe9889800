"""YAML text to plain values that remember their lines.

Built on PyYAML's events instead of its loader, so that limits apply before anything is expanded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from harness.config.problems import ConfigError, KeyPath, Problem, SourceLocation, dotted, shortened
from harness.config.secrets import may_hold_a_secret
from harness.config.yaml.scalars import Scalar, plain_scalar, tagged_scalar
from harness.text import HIDDEN

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 << 20

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_STANDARD_TAG = "tag:yaml.org,2002:"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Document:
    value: Any
    places: dict[KeyPath, SourceLocation]
    problems: list[Problem] = field(default_factory=list)  # those that did not stop the reading
    notices: list[str] = field(default_factory=list)
    ignored: dict[str, Any] = field(default_factory=dict)  # Determined's keys that do nothing here, by dotted name

    def place_of(self, path: KeyPath) -> SourceLocation:
        """Where `path` is written, or else the closest section around it."""
        while path not in self.places:
            path = path[:-1]
        return self.places[path]


@dataclass(frozen=True)
class _Node:
    content: "Scalar | list[_Node] | dict[str, _Node]"
    line: int
    # What it amounts to with every alias expanded.
    values: int = 1
    characters: int = 0
    depth: int = 0


def read_yaml(text: str, source: str) -> Document:
    composer = _Composer(text, source)
    try:
        root = composer.document()
    except yaml.YAMLError as error:
        raise ConfigError([*composer.problems, _syntax_problem(error, text, source)]) from None
    places: dict[KeyPath, SourceLocation] = {}

    def expand(node: _Node, path: KeyPath) -> Any:
        places[path] = SourceLocation(source, node.line)
        if isinstance(node.content, list):
            return [expand(item, (*path, index)) for index, item in enumerate(node.content)]
        if isinstance(node.content, dict):
            return {key: expand(item, (*path, key)) for key, item in node.content.items()}
        return node.content

    return Document(expand(root, ()), places, composer.problems)


class _Composer:
    def __init__(self, text: str, source: str) -> None:
        self.problems: list[Problem] = []
        self._source = source
        self._events: Iterator[Any] = yaml.parse(text, _Loader)
        self._anchors: dict[str, _Node] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> _Node:
        root = _Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), ())
                if root.content is None:
                    root = node
                elif node.content is not None:
                    self._note(_line(event), (), "a second document starts here. Keep one per file.")
        return root

    def _node(self, event: Any, path: KeyPath) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, path)
        values, characters = self._values, self._characters
        content: Scalar | list[_Node] | dict[str, _Node]
        children: list[_Node] = []
        if isinstance(event, yaml.ScalarEvent):
            self._count(_Node(None, _line(event), characters=len(event.value)), path)
            content = self._scalar(event, path)
        else:
            self._count(_Node(None, _line(event), depth=1), path)
            if event.tag not in (None, "!", _STANDARD_TAG + "map", _STANDARD_TAG + "seq"):
                self._refuse_tag(event, path)
            content = self._list(path) if isinstance(event, yaml.SequenceStartEvent) else self._map(path)
            children = list(content.values()) if isinstance(content, dict) else content
        depth = max((child.depth + 1 for child in children), default=0)
        node = _Node(content, _line(event), self._values - values, self._characters - characters, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, event: Any, path: KeyPath) -> _Node:
        if event.anchor not in self._anchors:
            name = _as_shown(event.anchor, path)
            message = f"*{name} refers to no finished &{name} above it. Define that first, or quote the text."
            raise self._fatal(_line(event), path, message)
        node = replace(self._anchors[event.anchor], line=_line(event))
        self._count(node, path)
        return node

    def _scalar(self, event: Any, path: KeyPath) -> Scalar:
        if event.tag in (None, "!"):
            return event.value if event.style or event.tag else plain_scalar(event.value)
        try:
            return tagged_scalar(event.value, event.tag.removeprefix(_STANDARD_TAG))
        except ValueError:
            self._refuse_tag(event, path)
            return plain_scalar(event.value)

    def _list(self, path: KeyPath) -> list[_Node]:
        items: list[_Node] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, (*path, len(items))))
        return items

    def _map(self, path: KeyPath) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, line = self._key(event, path), _line(event)
            value = replace(self._node(next(self._events), (*path, key)), line=line)
            if key == "<<" and not getattr(event, "style", None):
                for name, item in self._merge_entries(value, path):
                    merged.setdefault(name, item)
            elif key in own:
                self._note(line, (*path, key), f"duplicate key, first given on line {own[key].line}. Keep one.")
            else:
                own[key] = value
        return merged | own

    def _key(self, event: Any, path: KeyPath) -> str:
        if not isinstance(event, yaml.CollectionStartEvent):
            content = self._node(event, path).content
            if not isinstance(content, list | dict):
                # Configs travel as JSON, so a key is the text that was written, even `0` or `true`.
                return str(event.value if isinstance(event, yaml.ScalarEvent) else content)
        message = "a key must be text, not a list or a mapping. Quote a value that starts with { or [."
        raise self._fatal(_line(event), path, message)

    def _merge_entries(self, value: _Node, path: KeyPath) -> Iterator[tuple[str, _Node]]:
        for mapping in value.content if isinstance(value.content, list) else [value]:
            if isinstance(mapping.content, dict):
                yield from mapping.content.items()
            else:
                self._note(value.line, (*path, "<<"), "merges only mappings, as in `<<: *defaults`.")

    def _count(self, node: _Node, path: KeyPath) -> None:
        self._values += node.values
        self._characters += node.characters
        if len(path) + node.depth > MAX_DEPTH:
            raise self._fatal(node.line, path[:1], _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            message = (
                f"with aliases expanded, the file passes the limit of {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS >> 20} MiB of text. Keep bulk data in a file that the trial opens."
            )
            raise self._fatal(node.line, path[:1], message)

    def _refuse_tag(self, event: Any, path: KeyPath) -> None:
        tag = _as_shown(event.tag.replace(_STANDARD_TAG, "!!"), path)
        self._note(_line(event), path, f"cannot be read as {tag}. Remove the tag and write a plain value.")

    def _note(self, line: int, path: KeyPath, message: str) -> None:
        self.problems.append(Problem(SourceLocation(self._source, line), path, message))

    def _fatal(self, line: int, path: KeyPath, message: str) -> ConfigError:
        self._note(line, path, message)
        return ConfigError(self.problems)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _as_shown(text: str, path: KeyPath) -> str:
    """An unquoted password that begins with * or ! is read as an alias or a tag."""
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
