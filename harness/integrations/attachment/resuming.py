"""Which checkpoint a stage goes on from, and how its parts get back into the script."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.file_names import LOOP_PART
from harness.checkpoint.format.lazy_tensor import References
from harness.checkpoint.format.manifest import CODE_FILE
from harness.checkpoint.format.saved_state import SavedPosition, SavedState
from harness.checkpoint.format.script_folder import checksum_of
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import StateMap
from harness.integrations.attachment.stages import Stage
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.training.backends.single import SingleProcess
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.state.restoring.new_inputs import NewInputs
from harness.training.state.restoring.restorer import Restorer
from harness.training.state.restoring.resume_point import ResumePoint

# Returns the newest intact checkpoint's folder and the part of it that is in our format, as a collective.
FindNewest = Callable[[AttemptSpec, ProcessGroups], tuple[Path, ResumePoint] | None]


class Resumption:
    """A checkpoint that the same script saved, from which a stage goes on exactly."""

    def __init__(self, folder: Path, point: ResumePoint) -> None:
        self.folder = folder
        self.point = point
        self.progress: dict[str, Any] = point.saved.parts[LOOP_PART]  # as rank 0 saved it

    @classmethod
    def find(
        cls, attempt: AttemptFolder, spec: AttemptSpec, stage: Stage, groups: ProcessGroups, find_newest: FindNewest
    ) -> "Resumption | None":
        own = stage.checkpoints_among(attempt, spec.checkpoints)
        start = spec.start if spec.start and spec.start.keeps_position and not stage.number else None
        found = find_newest(spec.model_copy(update={"checkpoints": own, "start": start}), groups)
        resumption = cls(*found) if found and found[1].is_exact and LOOP_PART in found[1].saved.parts else None
        if own and resumption is None:
            raise CheckpointError(
                f"{own[0]} was not saved by this kind of loop. Start anew with `harness run --fresh`."
            )
        if resumption and resumption.progress["stage"] != stage.number:
            raise CheckpointError(f"{resumption.folder} is not of its script's first training. Use --warm-start.")
        return resumption

    def ran_as(self, spec: AttemptSpec) -> bool:
        """Return whether the script that saved this had the same code, arguments, hyperparameters and data."""
        manifest = self.point.saved.manifest
        code = manifest.files.get(CODE_FILE) if manifest else None
        has_other_code = code is not None and code.head_xxh3 != checksum_of(spec.code_archive)
        return not (has_other_code or NewInputs.since(manifest, spec).may_validate_otherwise)

    def restore(
        self,
        spec: AttemptSpec,
        backend: SingleProcess,
        parts: Mapping[str, Part],
        references: References,
        is_last: bool,
    ) -> None:
        """Restore these parts, as a collective. Only the last of a resume's restores says what it has found."""
        path, files = self.point.saved.path, backend.process_groups.files
        with files.reading():
            saved = open_checkpoint(path, self.point.trusts_pickle, files, backend.process_groups.runtime)
            point = dataclasses.replace(self.point, saved=saved)
            restorer = _PartRestorer(StateMap(parts, references), spec, backend, point)
            plan = restorer.match(point.saved)
            restorer.apply(plan)
        if is_last:
            if path != self.folder:
                plan.report.restored.insert(0, "the trainer's own files")
            point.saved.path = self.folder
            restorer.report(point.saved, plan.report, SavedPosition(self.progress["steps"], "its own count"))


class _PartRestorer(Restorer):
    def _edit(self, saved: SavedState) -> None:
        """Leave out what is restored at another time, but no model or optimizer that has lost its place."""
        kinds = {name.partition("/")[0] for name in self._state.parts} - {"data"}
        saved.parts = {
            n: part for n, part in saved.parts.items() if n in self._state.parts or n.partition("/")[0] in kinds
        }

    def _conditions(self, manifest: Any) -> dict[str, tuple[Any, Any]]:
        return {}  # The attachment names them, as the reason why the resume is not exact.


def start_from_elsewhere(
    spec: AttemptSpec, backend: SingleProcess, parts: Mapping[str, Part], references: References, weights_only: bool
) -> None:
    """Restore the checkpoint that `--warm-start` names, which may have any layout."""
    assert spec.start is not None
    start = spec.start.model_copy(update={"weights_only": weights_only or spec.start.weights_only})
    point = ResumePoint(open_checkpoint(locate(Path(start.path))[0], start.trust_pickle), start)
    Restorer(StateMap(parts, references), spec, backend, point).restore(SavedPosition(0, "a warm start"))
