"""What a restore found: the account that the user gets, or the mismatches that stop it."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

from harness.checkpoint.errors import CheckpointError


class MismatchKind(enum.StrEnum):
    MISSING = "missing"
    UNEXPECTED = "unexpected"
    MISSHAPEN = "misshapen"
    DIFFERENT = "different"


@dataclass(frozen=True)
class Mismatch:
    fault: MismatchKind
    name: str
    saved: str = "-"
    live: str = "-"
    cause: str | None = None  # where the part can tell it


@dataclass
class RestoreReport:
    # Whether the trial is the one that saved. If so, what training did to its structure is restored too.
    is_same_trial: bool
    is_a_warm_start: bool = False  # if so, optimizers keep the settings that the trial gave them
    is_weights_only: bool = False
    restored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the trial has it, the checkpoint does not
    unused: list[str] = field(default_factory=list)  # the checkpoint has it, the trial does not
    adapted: list[str] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    recast: set[str] = field(default_factory=set)  # tensors whose dtype is not the saved one

    def raise_mismatches(self, path: Path) -> None:
        if not self.mismatches:
            return
        rows = [("", "entry", "in the checkpoint", "in the trial")]
        rows += [(found.fault, found.name, found.saved, found.live) for found in self.mismatches]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
        causes = dict.fromkeys([*self._likely_causes(), *filter(None, (found.cause for found in self.mismatches))])
        advice = [f"Likely cause: {cause}" for cause in causes]
        models_fit = not any(found.name.startswith(("models/", "loose_parameters")) for found in self.mismatches)
        if models_fit and not self.is_same_trial and not any("--weights-only" in cause for cause in causes):
            advice.append("To go on without that state, pass --weights-only, which restores the models alone.")
        raise CheckpointError(
            f"The checkpoint {path} does not fit this trial, and nothing was loaded.\n{table}" + "\n".join(advice)
        )

    def _likely_causes(self) -> list[str]:
        missing, unexpected, misshapen = (
            [found for found in self.mismatches if found.fault is fault and found.cause is None]
            for fault in (MismatchKind.MISSING, MismatchKind.UNEXPECTED, MismatchKind.MISSHAPEN)
        )
        causes = ["a layer has another size. Use the hyperparameters that the checkpoint had."] if misshapen else []
        if missing and sorted(found.live for found in missing) == sorted(found.saved for found in unexpected):
            causes.append("layers were renamed or moved. Rename them back, or in on_checkpoint_load_start.")
        elif missing and unexpected:
            causes.append("the checkpoint is of another architecture. Build the model that saved it.")
        elif missing:
            causes.append("the trial has gained layers. Remove them, or fill them in in on_checkpoint_load_start.")
        elif unexpected:
            causes.append("the trial has lost layers. Add them back, or drop them in on_checkpoint_load_start.")
        return causes

    def caveats(self) -> list[str]:
        lines = list(self.adapted)
        if self.missing:
            lines.append(f"Not in the checkpoint, so starting afresh: {', '.join(self.missing)}.")
        if self.unused:
            lines.append(f"In the checkpoint but not in the trial, so unused: {', '.join(self.unused)}.")
        return lines
