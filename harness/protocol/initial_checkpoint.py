"""A checkpoint from outside the trial, and how much of it a trial starts with."""

from pydantic import BaseModel, ConfigDict


class InitialCheckpoint(BaseModel):
    model_config = ConfigDict(frozen=True)

    given: str | None = None  # the path on the command line, or None if the config names the checkpoint
    keeps_position: bool = False
    weights_only: bool = False
    at_batch: int | None = None
    trust_pickle: bool = False
    # Settled when the experiment is created.
    path: str = ""
    url: str | None = None  # if `path` is in a download of that
    seed: int | None = None  # these two are the saver's, where continuing exactly needs them
    threads: int | None = None

    def request(self) -> tuple[object, ...]:
        """Return the options that must agree for two commands to mean the same experiment."""
        return self.given, self.keeps_position, self.weights_only, self.at_batch
