"""Runs people's own scripts, calmly and with interruptions."""

import json
import re

import pytest


class Scripts:
    """Runs the scripts in `tests/trials`, which take their variant and their interruptions from `script_parts`."""

    def __init__(self, lab, python):
        self.lab = lab
        self.python = python

    def keys(self, script, *variant, pauses=(), kills=(), launcher="", metric="eval_loss", **keys):
        plan = json.dumps({"variant": variant, "pauses": list(pauses), "kills": list(kills)})
        return keys | {
            "trial": f"{launcher} {self.python} {script}.py '{plan}' {{{{lr}}}}",
            "hparams": {"lr": 0.01} | keys.get("hparams", {}),
            "searcher": {"metric": metric, "max_length": None} | keys.get("searcher", {}),
            "max_restarts": len(kills),
        }

    def run(self, *arguments, **keys):
        return self.lab.run(**self.keys(*arguments, **keys))

    def check_exact(self, *arguments, pauses=(), kills=(), **keys):
        """Run calmly, and again with the interruptions, and compare the histories and what the script ended with."""
        calm = self.run(*arguments, **keys)
        period = {"min_checkpoint_period": {"batches": 3}} if kills else {}
        rough = self.run(*arguments, pauses=pauses, kills=kills, **period | keys)
        assert rough.trial["attempts"] == len(pauses) + len(kills) + 1, rough.log
        assert calm.history("batches", "validation"), calm.log
        assert ends_of(rough) == ends_of(calm)
        assert len(ends_of(rough)) == 1
        assert json.dumps(rough.trial["metrics"]) == json.dumps(calm.trial["metrics"])
        assert rough.trial["exact"], rough.log
        assert "Traceback" not in rough.log or (kills and "resources" in keys)  # The other ranks lose their peer.
        assert not re.search(r"Attempt \d+ failed.*Connection (closed|reset)", rough.log)
        return calm, rough


def on_ranks(count):
    return {
        "launcher": f"torchrun --standalone --nproc-per-node {count} --no-python",
        "resources": {"slots_per_trial": count},
    }


def cases(*rows):
    """Parametrize a test by a script's variant, and the steps in which it is paused and killed."""
    names = ["-".join(variant) or "plain" for variant, _, _ in rows]
    return pytest.mark.parametrize(("variant", "pauses", "kills"), rows, ids=names)


def ends_of(result):
    """What the script wrote after its training, each time that it got there."""
    path = result.working_folder / "ends.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
