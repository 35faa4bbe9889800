"""All of a trial's resumable state, as one map of named parts that saving and loading walk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.format import shards
from harness.checkpoint.format.encoding import Encoder
from harness.checkpoint.format.lazy_tensor import Loader, References
from harness.checkpoint.restore.preloading import Destinations
from harness.checkpoint.restore.report import Mismatch, MismatchKind, RestoreReport
from harness.checkpoint.state.aliases import separate_aliases
from harness.checkpoint.state.part import Apply, Part
from harness.checkpoint.write.write_plan import EncodedState
from harness.text import abbreviate

# A part under this prefix is as it was before the report and validation that only the trial's end called for.
BEFORE_CLOSING = "before_closing/"


@dataclass(frozen=True)
class Plan:
    """A restore that is known to fit."""

    steps: list[Apply]
    report: RestoreReport
    destinations: Callable[[], Destinations]

    def apply(self) -> None:
        for step in self.steps:
            step()


@dataclass(frozen=True)
class StateMap:
    parts: Mapping[str, Part]  # in the order that they are restored
    references: References

    def of_kind(self, kind: str) -> dict[str, Part]:
        return {name: part for name, part in self.parts.items() if name.startswith(f"{kind}/")}

    def capture(self) -> dict[str, Any]:
        return {name: part.capture() for name, part in self.parts.items()}

    def encode(self, state: Mapping[str, Any], rank: int) -> EncodedState:
        parts = {name: self.parts.get(name.removeprefix(BEFORE_CLOSING)) for name in state}
        own = [name for name, part in parts.items() if part and part.per_rank]
        scattered = [name for name, part in parts.items() if part and part.is_scattered]
        encoder = Encoder(self.references)
        # Shared parts first, so that a tensor which is also in a rank's own keeps the name that all ranks know.
        shared = {name: encoder.encode(value, name) for name, value in state.items() if name not in own + scattered}
        replicated = [name for name, tensor in encoder.tensors.items() if not shards.is_sharded(tensor)]
        return EncodedState(
            shared=shared,
            scattered={name: encoder.encode(state[name], name) for name in scattered},
            own={name: encoder.encode(state[name], f"ranks/{rank}/{name}") for name in own},
            tensors=encoder.tensors,
            pickled=encoder.pickled,
            replicated=replicated,
        )

    def match(
        self,
        saved: Mapping[str, Any],
        loader: Loader,
        path: Path,
        is_same_trial: bool,
        is_a_warm_start: bool = False,
        is_weights_only: bool = False,
    ) -> Plan:
        """Plan a restore without changing any value, or raise one error that lists every mismatch."""
        unused = [name for name, value in saved.items() if name not in self.parts and not _is_empty(value)]
        report, steps = RestoreReport(is_same_trial, is_a_warm_start, is_weights_only, unused=unused), []
        taken: list[tuple[Part, Any]] = []
        for name, part in sorted(self.parts.items(), key=lambda item: item[1].applies_last):
            if name in saved:
                if not part.is_bookkeeping:
                    report.restored.append(name)
                taken.append((part, part.load(saved[name], loader)))
                steps.append(part.match(name, taken[-1][1], report))
            elif part.required and is_same_trial:
                report.mismatches.append(Mismatch(MismatchKind.MISSING, name, live="a whole part"))
            else:
                steps.append(part.match_nothing(report))
                if not part.is_bookkeeping:
                    report.missing.append(name)
        report.raise_mismatches(path)
        separated = separate_aliases(filter(None, (part.module_tensors(value) for part, value in taken)))
        if separated and not is_same_trial:
            names = abbreviate(separated, 4)
            report.adapted.append(f"These were saved with values of their own, so share no memory: {names}.")
        return Plan(steps, report, lambda: {k: v for part, value in taken for k, v in part.destinations(value).items()})


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, Mapping | list) and not value)
