"""All of a trial's resumable state, as one map of named parts that saving and loading walk."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.encoding import Encoder, References
from harness.checkpoint.parts.base import Part
from harness.checkpoint.report import RestoreReport
from harness.checkpoint.writer import EncodedState

# A part under this prefix is as it was before the report and validation that only the trial's end called for.
BEFORE_CLOSING = "before_closing/"


@dataclass(frozen=True)
class StateMap:
    parts: Mapping[str, Part]  # in the order that they are restored
    references: References

    def capture(self) -> dict[str, Any]:
        return {name: part.capture() for name, part in self.parts.items()}

    def encode(self, state: Mapping[str, Any], rank: int) -> EncodedState:
        encoder = Encoder(self.references)
        shared, own = {}, {}
        for name, value in state.items():
            part = self.parts.get(name.removeprefix(BEFORE_CLOSING))
            if part is not None and part.per_rank:
                own[name] = encoder.encode(value, f"ranks/{rank}/{name}")
            else:
                shared[name] = encoder.encode(value, name)
        return EncodedState(shared, own, encoder.tensors, encoder.pickled)

    def restore(self, saved: Mapping[str, Any], path: Path) -> RestoreReport:
        """Match every part, and only if all of them fit, apply them."""
        report = RestoreReport(unused=[name for name in saved if name not in self.parts])
        steps = []
        for name, part in self.parts.items():
            if name in saved:
                steps.append(part.match(name, saved[name], report))
                report.restored.append(name)
            elif part.required:
                report.mismatches.append((name, "is not in the checkpoint"))
            else:
                report.missing.append(name)
        report.raise_mismatches(path)
        for apply in steps:
            apply()
        return report
