"""A checkpoint from outside the trial, and how much of it a trial starts with."""

from pydantic import BaseModel, ConfigDict


class InitialCheckpoint(BaseModel):
    model_config = ConfigDict(frozen=True)

    given: str | None = None  # the path on the command line, or None if the config names the checkpoint
    keeps_position: bool = False
    weights_only: bool = False
    at_batch: int | None = None
    trust_pickle: bool = False
    is_only_scored: bool = False  # What only training needs is then left out, unless the resume is exact.
    # The fields below are filled in when the experiment is created.
    path: str = ""
    url: str | None = None  # This is the URL that `path` was downloaded from, if any.
    seed: int | None = None  # Seed and threads come from the trial that saved it, if an exact resume needs them.
    threads: int | None = None

    def request(self) -> tuple[object, ...]:
        """Return the options that must agree for two commands to mean the same experiment."""
        return self.given, self.keeps_position, self.weights_only, self.at_batch
