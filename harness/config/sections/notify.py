import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from harness.config.sections.base import Section
from harness.text import HIDDEN

Occasion = Literal["ended", "failed", "waiting"]


def _check_command(line: str) -> str:
    if "\0" in line or not line.strip():
        raise ValueError("expected a line for the shell.")
    return line


def _check_webhook(url: str) -> str:
    if url != HIDDEN and not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):  # It is a secret, so it is not quoted.
        raise ValueError("expected an address that begins with https:// and has no spaces.")
    return url


class Notify(Section):
    """How you are told that the experiment has ended, has failed or waits for a disk."""

    command: Annotated[str, AfterValidator(_check_command)] | None = None
    """A line for the shell. It gets the news in HARNESS_MESSAGE, and as JSON on its standard input."""
    webhook: Annotated[str, AfterValidator(_check_webhook)] | None = None
    """An address to post the news to, as JSON whose `text` Slack and Mattermost show."""
    events: list[Occasion] = ["ended", "failed", "waiting"]
    """The occasions on which to tell you."""
