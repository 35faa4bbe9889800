import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from harness.config.sections.base import Section
from harness.text import HIDDEN

Occasion = Literal["ended", "failed", "waiting"]
_ALL: list[Occasion] = ["ended", "failed", "waiting"]


def _check_command(line: str) -> str:
    if "\0" in line or not line.strip():
        raise ValueError("expected a line for the shell.")
    return line


def _check_webhook(url: str) -> str:
    if url != HIDDEN and not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):  # It is a secret, so it is not quoted.
        raise ValueError("expected an address that begins with https:// or http://, and has no spaces.")
    return url


class Notify(Section):
    """How you are told that the experiment has ended, has failed or waits for a disk."""

    command: Annotated[str, AfterValidator(_check_command)] | None = None
    """A line for the shell. It gets the news in HARNESS_MESSAGE, and as JSON on its standard input."""
    webhook: Annotated[str, AfterValidator(_check_webhook)] | None = None
    """An address to post the news to, as JSON whose `text` Slack and Mattermost show."""
    events: list[Occasion] = _ALL
    """The occasions on which to tell you."""

    @model_validator(mode="after")
    def _events_have_a_means(self) -> Self:
        if self.events != _ALL and self.events and not (self.command or self.webhook):
            raise ValueError("events tells nobody by itself. Add a `webhook` or a `command`.")
        return self
