"""The sample checkpoints of other tools, and what each should restore."""

import hashlib
import json
import struct

from tests.support.paths import SAMPLES

FOREIGN = SAMPLES / "foreign"
NAMES = sorted(folder.name for folder in FOREIGN.iterdir())


def sample(name):
    return FOREIGN / name / "checkpoint"


def expected(name):
    return json.loads((FOREIGN / name / "expected.json").read_text())


def hparams_for(name):
    facts = expected(name)
    return {
        "heads": name.startswith("xla"),
        "mode": None if name.startswith("xla") else "STEP_EVERY_BATCH",
        "models": ["a", "b"][: len(facts["models"])],
        "scaler": bool(facts["scaler"] or facts.get("amp_state")),
        "counter": bool(facts["callbacks"]),
    }


def weights(name):
    return [{key: entry["sha256"] for key, entry in model.items()} for model in expected(name)["models"]]


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def float_digest(number):
    return hashlib.sha256(struct.pack("<f", number)).hexdigest()


def slots_of(slots):
    """A step count is listed by its value or, where it is a tensor, by its digest."""
    counts = {float_digest(count): count for count in range(20)}
    step = slots["step"].get("value") or counts[slots["step"]["sha256"]]
    return {slot: entry.get("sha256") for slot, entry in slots.items()} | {"step": step}


def assert_restored(name, start, batches):
    facts = expected(name)
    position = facts["steps_completed"]
    assert (start["batch"], start["lr"], start["models"]) == (position, facts["lr"], weights(name))
    for found, optimizer in zip(start["optimizers"], facts["optimizers"], strict=True):
        assert found == {key: slots_of(slots) for key, slots in optimizer["state"].items() if slots}
    if facts["schedulers"]:
        assert start["last_epochs"] == [scheduler["last_epoch"] for scheduler in facts["schedulers"]]
    if facts["cpu_rng_sha256"]:
        assert start["rng"] == facts["cpu_rng_sha256"]
    assert start["counter"] == (facts["callbacks"] or {}).get("counter")
    if "amp_state" in facts:
        assert (start["scaler"]["scale"], start["scaler"]["_growth_tracker"]) == (32768, 11)
    else:
        assert start["scaler"] == facts["scaler"]
    assert batches == [[index, index // 8, index % 8 * 8] for index in range(position, 18)]
