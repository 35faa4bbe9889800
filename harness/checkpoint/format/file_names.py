"""The names of a checkpoint's folder and of its manifest. This imports no model, so that a transfer starts quickly."""

import uuid

MANIFEST_FILE = "manifest.json"


def is_uuid(name: str) -> bool:
    try:
        return str(uuid.UUID(name)) == name
    except ValueError:
        return False
