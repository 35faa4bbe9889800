"""The text of an experiment file, however an editor saved it."""

import codecs
import re
from pathlib import Path

from harness.config.problems import ConfigError, Problem, SourceLocation
from harness.errors import cause_of

MAX_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_STRUCTURE = re.compile(r"^[ \u00a0]*(?:-[ \u00a0]+)*(?:[\w.-]+:[ \u00a0]+)?", re.MULTILINE)  # a line up to its value


def read_text(path: Path) -> str:
    def refuse(message: str, line: int | None = None) -> ConfigError:
        return ConfigError([Problem(SourceLocation(str(path), line), (), message)])

    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refuse(f"cannot be read: {cause_of(error)}. Give the path of an experiment's YAML.") from None
    if len(raw) > MAX_BYTES:
        raise refuse("is larger than the limit of 1 MiB. Keep bulk data in a file that the trial opens.")
    encoding = _encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        message = f"byte 0x{raw[error.start]:02x} is not valid {encoding.upper()}. Save the file as UTF-8."
        raise refuse(message, line) from None
    text = re.sub("\r+\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise refuse(f"holds the control character {control[0]!a}. Remove it.", line)
    # Text pasted from a web page has no-break spaces, which YAML would take for part of the key.
    return _STRUCTURE.sub(lambda start: start[0].replace("\u00a0", " "), text)


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # Without a mark, YAML tells the encoding by the zero bytes of the first character.
    zeros = "".join("x" if byte else "0" for byte in raw[:4])
    return {"000x": "utf-32-be", "x000": "utf-32-le", "0x0x": "utf-16-be", "x0x0": "utf-16-le"}.get(zeros, "utf-8")
