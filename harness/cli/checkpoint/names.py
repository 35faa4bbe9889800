"""Lets a checkpoint's uuid stand for its path, and its path for its uuid."""

from harness.cli.common.connecting import connect
from harness.service.queries.checkpoints import is_a_bare_uuid, location_of, uuid_at


def path_or_uuid(given: str) -> str:
    """Return a checkpoint's path or URL, for which the uuid of one in the home may stand."""
    return connect().query(location_of, given) if is_a_bare_uuid(given) else given


def uuid_or_path(given: str) -> str:
    """Return the uuid of a checkpoint in the home, for which its path or URL may stand."""
    return connect().query(uuid_at, given) if "/" in given else given
