"""Makes users' text safe to print: it cannot steer a terminal, pass for a line of ours, or show a URL's password."""

import json
import re

HIDDEN = "********"

# C0 and C1 controls, line separators, overrides of the writing direction, and surrogates, which no encoding takes.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_IN_ANY_TEXT = re.compile(f"[{_CONTROLS}]")
_IN_ONE_LINE = re.compile(rf"[\t\n{_CONTROLS}]")
_COLOUR = re.compile(r"(\x1b\[[\d;]*m)")
_VALUE = r"""(?![{<]|%[s(]|\$[{(]|(?-i:\$[A-Z_]+\b))"""  # a real value, and not a template's placeholder
_CREDENTIALS = "token|key|secret|password|passwd|pwd|sig|signature|credential"
_IN_A_URL = (
    re.compile(
        rf"""(://(?:[^\s:/@"']+@[\w.-]+(?!:\d+\b)|[^\s:/@"']*):){_VALUE}(?:[^\s/"']+|(?!\d*/)[^\s@"']{{1,256}})(?=@)"""
    ),
    re.compile(rf"""(https?://){_VALUE}[^\s:/@"']+(?=@)"""),  # a token in the place of the user's name
    re.compile(rf"""(?i)([?&;][\w-]{{0,40}}(?:{_CREDENTIALS})=){_VALUE}[^\s&;"']+"""),
)


def without_url_passwords(text: str) -> str:
    if "://" in text:
        for pattern in _IN_A_URL:
            text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def one_line(text: str) -> str:
    """Return a name or a value with every control character written as an escape."""
    return _IN_ONE_LINE.sub(_escaped, without_url_passwords(text))


def printable(text: str) -> str:
    """Return a message with every control character but tabs and line ends written as an escape."""
    return _IN_ANY_TEXT.sub(_escaped, without_url_passwords(text))


def printable_in_colour(text: str) -> str:
    """Return what a trial printed as `printable` does, but with its colours."""
    return "".join(piece if index % 2 else printable(piece) for index, piece in enumerate(_COLOUR.split(text)))


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def abbreviate(names: list[str], most: int = 3) -> str:
    """Return the first few names, and how many more there are."""
    return ", ".join(map(one_line, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def are_alike(one: object, other: object) -> bool:
    """Return whether two values are the same as JSON, in which NaN equals itself."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
