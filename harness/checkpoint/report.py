"""What a restore found: the account that the user gets, or the mismatches that stop it."""

from dataclasses import dataclass, field
from pathlib import Path

from harness.checkpoint.errors import CheckpointError


@dataclass
class RestoreReport:
    restored: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the trial has it, the checkpoint does not
    unused: list[str] = field(default_factory=list)  # the checkpoint has it, the trial does not
    adapted: list[str] = field(default_factory=list)
    mismatches: list[tuple[str, str]] = field(default_factory=list)  # what, and how
    recast: set[str] = field(default_factory=set)  # tensors whose dtype is not the saved one

    def raise_mismatches(self, path: Path) -> None:
        if not self.mismatches:
            return
        width = max(len(name) for name, _ in self.mismatches)
        rows = "".join(f"  {name:<{width}}  {fault}\n" for name, fault in self.mismatches)
        raise CheckpointError(
            f"The checkpoint {path} does not fit this trial, and nothing was loaded:\n{rows}"
            "Use the code and hyperparameters that saved it, or start a new experiment."
        )

    def caveats(self) -> list[str]:
        lines = list(self.adapted)
        if self.missing:
            lines.append(f"Not in the checkpoint, so starting afresh: {', '.join(self.missing)}.")
        if self.unused:
            lines.append(f"In the checkpoint but not in the trial, so unused: {', '.join(self.unused)}.")
        return lines
