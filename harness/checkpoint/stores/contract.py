"""What a transfer's process and the `Runner` that starts it agree on.

The process imports this in place of `remote.py`, whose pydantic would add a quarter to its start-up time.
"""

from pathlib import Path

NOT_FOUND = 3  # an exit code
STALL_VARIABLE = "HARNESS_STALL_SECONDS"
STALLED = "the transfer stalled"
FINISHED = "finished "  # It begins each line by which a job reports a file that is through.
SHORTEST_STALL_SECONDS = 15  # Silence for less than this may be a busy server.
# This comes before the libraries' own timeouts of a minute, after which they would send the request again and so seem
# to make progress.
LONGEST_STALL_SECONDS = 45


def partial_of(download: Path) -> Path:
    """Return the folder that a download fills, from one try to the next, before it gets its name."""
    return download.with_name(f"{download.name}.partial")
