"""One file of trials, run on real Determined's local mode and here."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.determined]


def here(harness, *arguments, **variables):
    harness.environment |= variables
    harness("python", harness.code / "det_parity.py", out := harness.folder / "ours.json", *arguments)
    return json.loads(out.read_text())


def there(determined, harness, *arguments):
    determined("det_parity.py", out := harness.folder / "theirs.json", *arguments, cwd=harness.code)
    return json.loads(out.read_text())


def test_weights_metrics_rates_and_hooks_are_determineds(harness, determined):
    theirs, ours = there(determined, harness, "all"), here(harness, "all")
    assert list(ours) == list(theirs)
    for case in theirs:
        assert ours[case] == theirs[case], case
    scales = [note[1] for note in theirs["scaler"] if note[0] == "scale"]
    assert scales != sorted(scales) != scales[::-1], "the scale must both fall and rise"
    assert len({str(notes[-1]) for notes in theirs.values()}) > 12, "the cases must differ"


def test_determineds_checkpoint_ends_on_the_bits_of_its_uninterrupted_run(harness, determined):
    straight = there(determined, harness, "dropout")
    steps = {
        json.loads(file.read_text())["steps_completed"]: file.parent
        for file in harness.folder.glob("determined/*/metadata.json")
    }
    resumed = here(harness, "dropout", FROM=str(steps[10]))
    assert next(note[2] for note in resumed if note[0] == "batch") == 10
    assert resumed[-1] == straight[-1]

    config = harness.config("det_parity:ByBatch", 24, {"dropout": 0.3, "mode": "STEP_EVERY_BATCH"})
    harness("run", config, "--resume-from", steps[10])
    final = harness.trial()["latest_checkpoint"]["path"]
    harness("checkpoint", "diff", final, steps[24], "--part", "models")

    load = "from determined import pytorch; import sys; t = pytorch.load_trial_from_checkpoint_path(sys.argv[1])"
    show = f"{load}; print(type(t).__name__, t.head.weight.tolist())"
    assert harness("python", "-c", show, steps[24]) == harness("python", "-c", show, final)
    downloaded = harness("trial", "download", 1, "--latest", "-q").strip()
    assert determined("-c", show, downloaded, cwd=harness.folder) == harness("python", "-c", show, final)
