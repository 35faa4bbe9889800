"""`{{name}}` in an entrypoint, which stands for a hyperparameter's value."""

import functools
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.config.problems import Finding, KeyPath, dotted
from harness.config.sections.hyperparameters import leaves, ranges
from harness.errors import nearest
from harness.text import abbreviate

UNREAD_PREFIX = "The search varies"  # `SearchProgress` knows such a failure by this.
_PLACEHOLDER = re.compile(r"\{\{ *(\w[\w./-]*) *\}\}")
# The shell's escapes and quoted stretches, and the text between them.
_STRETCH = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|(?P<single_quoted>'[^']*')|[^\\"']+""", re.DOTALL)


def values_for(hparams: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return what the placeholders stand for. `{{seed}}` is the trial's seed, unless a hyperparameter has that name."""
    return {"seed": seed, **hparams}


def names_in(entrypoint: str | Sequence[str]) -> list[str]:
    words = [entrypoint] if isinstance(entrypoint, str) else entrypoint
    return list(dict.fromkeys(name for word in words for name in _PLACEHOLDER.findall(word)))


def fill_words(words: Sequence[str], hparams: Mapping[str, Any]) -> list[str]:
    texts = _texts_of(hparams)
    return [_PLACEHOLDER.sub(lambda match: texts.get(match[1], match[0]), word) for word in words]


def fill_line(line: str, hparams: Mapping[str, Any]) -> str:
    """Return the line for the shell. Each value goes through a variable, so the shell never reads it as code."""
    texts = _texts_of(hparams)
    variables = {name: f"harness_value_{index}" for index, name in enumerate(names_in(line)) if name in texts}

    def expansion(is_single_quoted: bool, match: re.Match[str]) -> str:
        if (variable := variables.get(match[1])) is None:
            return match[0]
        one_word = f'${{{variable}+"${variable}"}}'  # This form is one word both inside double quotes and outside.
        return f"'{one_word}'" if is_single_quoted else one_word

    def fill_stretch(stretch: re.Match[str]) -> str:
        return _PLACEHOLDER.sub(functools.partial(expansion, bool(stretch["single_quoted"])), stretch[0])

    assignments = "".join(f"{variable}={shlex.quote(texts[name])}; " for name, variable in variables.items())
    return assignments + _STRETCH.sub(fill_stretch, line)


def _texts_of(hparams: Mapping[str, Any], path: KeyPath = ()) -> dict[str, str]:
    """Return each value, at any depth, by its dotted name. What is not text is written as JSON."""
    texts = {}
    for name, value in hparams.items():
        texts[_name_of((*path, name))] = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        if isinstance(value, Mapping):
            texts = _texts_of(value, (*path, name)) | texts
    return texts


def _name_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def searched_but_not_passed(entrypoint: str | Sequence[str], hyperparameters: Mapping[str, Any]) -> list[str]:
    """Return the ranges that no placeholder hands to the command, whole or in part."""
    passed = [f"{name}." for name in names_in(entrypoint)]
    searched = map(_name_of, ranges(hyperparameters))
    return [name for name in searched if not any(f"{name}.".startswith(p) or p.startswith(f"{name}.") for p in passed)]


def unread_message(names: list[str]) -> str:
    return (
        f"{UNREAD_PREFIX} {abbreviate(names)}, which the script never read, so all its trials would train alike. "
        f"Pass each in the entrypoint, as in `--{names[0]} {{{{{names[0]}}}}}`, or call harness.hyperparameters()."
    )


def check_placeholders(entrypoint: str | Sequence[str], hyperparameters: Mapping[str, Any]) -> Iterator[Finding]:
    """Check that every placeholder has a value in every trial. The hyperparameters are as they were written."""
    known: dict[str, str] = {}  # each name, with all that its values may hold
    for path, leaf in leaves(hyperparameters):
        choices = [_texts_of({_name_of(path): value}) for value in _listed_values(leaf)]
        known |= {name: "".join(each[name] for each in choices) for name in set.intersection(*map(set, choices))}
        known |= {_name_of(path[:depth]): "" for depth in range(1, len(path))}
    for name in names_in(entrypoint):
        if "\0" in known.get(name, ""):
            yield ("entrypoint",), f"{{{{{name}}}}} may hold a NUL character, as no argument can. Remove that."
        elif name not in known and name != "seed":
            meant = nearest(name, known)
            listed = f"It has {abbreviate(sorted(known), 8)}." if known else f"Add `{dotted((name,))}:` under that key."
            fix = f"Did you mean {{{{{meant}}}}}?" if meant else listed
            yield ("entrypoint",), f"{{{{{name}}}}} is not in `hyperparameters`. {fix}"


def _listed_values(leaf: Any) -> list[Any]:
    if not isinstance(leaf, dict):
        return [leaf]
    values = leaf.get("vals")
    return values if isinstance(values, list) and values else [leaf.get("val")]
