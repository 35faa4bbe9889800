"""Names in and of a checkpoint's folder. This imports no model, so that a transfer starts quickly."""

import uuid

MANIFEST_FILE = "manifest.json"
LOOP_PART = "loop"  # the part with an attached loop's counters


def is_uuid(name: str) -> bool:
    try:
        return str(uuid.UUID(name)) == name
    except ValueError:
        return False
