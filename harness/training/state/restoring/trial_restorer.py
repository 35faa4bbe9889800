"""What a PyTorchTrial adds to a restore: its hooks, its attribute names, its settings and its place in the data."""

import functools
from collections.abc import Sequence
from typing import Any

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.file_names import LOOP_PART
from harness.checkpoint.format.manifest import CODE_FILE, Manifest
from harness.checkpoint.format.saved_state import SavedPosition, SavedState
from harness.checkpoint.format.script_folder import checksum_of
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.hook_view import EXTRAS, edit_through_hook_view
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import BEFORE_CLOSING, Plan, StateMap
from harness.protocol.spec import AttemptSpec
from harness.text import are_alike
from harness.training.data.stream import TrainingStream
from harness.training.live_trial import LiveTrial
from harness.training.metrics import TrainingMetrics
from harness.training.reporting.reporter import supersede_tensorboard
from harness.training.resume_check import Expectations
from harness.training.sequencer import WorkloadSequencer
from harness.training.settings.records import changes, plain
from harness.training.settings.trial_settings import SETTINGS
from harness.training.state.held_state import fill_averages, held_state
from harness.training.state.restoring.reshard import Resharder
from harness.training.state.restoring.restorer import Restorer
from harness.training.state.restoring.resume_point import ResumePoint
from trial_api import LRScheduler
from trial_api._runtime import Run

_MAY_DECIDE_THE_DATA = ("attributes", "data", "dataset")
_READ_BY_TRIALS = ("data", "optimizations")


def starting_position(point: ResumePoint, run: Run) -> SavedPosition:
    """Return where a built trial begins. Its schedulers tell what their saved counts mean."""
    modes = LRScheduler.StepMode
    per_step = {modes.STEP_EVERY_BATCH: 1, modes.STEP_EVERY_OPTIMIZER_STEP: run.aggregation_frequency}
    strides = {
        f"lr_schedulers/{index}": per_step.get(scheduler._step_mode, 0) * scheduler._frequency or None
        for index, scheduler in enumerate(run.lr_schedulers)
    }
    return point.position(run.aggregation_frequency, strides)


class TrialRestorer(Restorer):
    def __init__(
        self,
        state: StateMap,
        spec: AttemptSpec,
        point: ResumePoint,
        live: LiveTrial,
        sequencer: WorkloadSequencer,
        stream: TrainingStream,
    ) -> None:
        super().__init__(state, spec, live.backend, point)
        self._live = live
        self._run = live.run
        self._sequencer = sequencer
        self._stream = stream

    def match(self, saved: SavedState, undoes_closing: bool = False) -> Plan:
        point, batches, total = self._point, self._run.initial_batch, self._sequencer.total_batches
        if point.is_exact and LOOP_PART in saved.parts:
            raise CheckpointError(
                f"{saved.path} was saved by a script's loop, whose place in the data a trial class cannot take. "
                "Use --warm-start."
            )
        if point.start is not None and batches > total:
            raise CheckpointError(
                f"{saved.path} is at batch {batches}, past searcher.max_length ({total} batches). "
                "Raise max_length, or count from 0 with --warm-start."
            )
        # These are read first, since matching takes parts out of `saved`.
        is_unchanged, settings = self._is_built_as_saved(saved), saved.parts.get(SETTINGS)
        was_closed = bool(saved.of_kind("before_closing"))
        plan = super().match(saved, undoes_closing)
        plan.steps.append(functools.partial(self._settle_settings, saved, settings, is_unchanged, plan.report))
        if not point.is_exact and self._spec.split_to_score is not None:
            plan.steps.append(functools.partial(fill_averages, self._live, plan.report))
        if not point.is_exact:
            plan.steps.append(functools.partial(self._sequencer.start_at, batches))
            plan.steps.append(functools.partial(self._stream.start_after, batches))
        elif point.start is not None:
            plan.steps.append(self._sequencer.adopt)
        elif was_closed and saved.parts["sequencer"]["reported_at"] < batches:
            plan.steps.append(functools.partial(supersede_tensorboard, self._run, batches))
        if saved.manifest is not None and self._has_other_hyperparameters(saved.manifest):
            plan.steps.append(self._sequencer.report_before_training)
        return plan

    def expectations(self, saved: SavedState, undoes_closing: bool) -> Expectations:
        """Return what the resume is to be checked against. Call it before `match`, which rearranges `saved`."""
        if (manifest := saved.manifest) is None or not self._point.is_exact or "sequencer" not in saved.parts:
            return Expectations()
        is_built_alike = self._is_built_as_saved(saved, whatever_the_lengths=True)
        for name, (before, now) in self._conditions(manifest).items():
            if before != now and (is_built_alike or name != "epoch length"):
                return Expectations(is_built_alike, cause=f"the {name} was {before} and is now {now}")
        # The fingerprint was taken after the closing validation, which may have changed the data.
        is_undone = undoes_closing and any(BEFORE_CLOSING + name in saved.parts for name in _MAY_DECIDE_THE_DATA)
        is_known = is_built_alike and manifest.next_data and not is_undone
        return Expectations(is_built_alike, manifest.next_data[self._live.ranks.rank] if is_known else None)

    def report(self, saved: SavedState, report: RestoreReport, position: SavedPosition) -> None:
        lost = position.count % self._run.aggregation_frequency
        if lost and not self._point.is_exact:
            note = f"The next optimizer step lacks the gradients of {lost} batches, which were not saved."
            saved.notes.insert(0, note)
        super().report(saved, report, position)

    def _conditions(self, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
        epoch_length = self._point.saved.parts["sequencer"]["epoch_length"]
        return super()._conditions(manifest) | {"epoch length": (epoch_length, self._run.epochs.built_length)}

    def _reshard(self, saved: SavedState, resharder: Resharder) -> None:
        merge_data = functools.partial(self._stream.inherit, notes=saved.notes)
        merge_metrics = functools.partial(TrainingMetrics.inherit, averages_ranks=self._run.average_training_metrics)
        resharder.take_own_parts({"data": merge_data, "metrics": merge_metrics})
        if self._stream.is_staggered and not resharder.is_resized and saved.manifest is not None:
            before = saved.manifest.hyperparameters.get("global_batch_size"), saved.parts["sequencer"]["epoch_length"]
            if before != (self._run.hparams.get("global_batch_size"), self._run.epochs.built_length):
                resharder.merge("data", merge_data)

    def _edit(self, saved: SavedState) -> None:
        def run_hooks(view: dict[str, object]) -> None:
            view.update(self._loader.load(view))
            self._live.callbacks.call("on_checkpoint_load_start", view)

        if self._live.callbacks.any_overrides("on_checkpoint_load_start"):
            saved.parts = edit_through_hook_view(self._backend.for_restoring(saved.parts), run_hooks)
            if saved.layout in ("trial-harness", "Determined"):  # there, only hooks add keys
                saved.parts.pop(EXTRAS, None)

    def _attribute_names(self) -> dict[str, str]:
        names = {id(value): name for name, value in reversed(vars(self._live.trial).items())}
        kinds: dict[str, Sequence[object]] = {
            "models": self._run.models,
            "optimizers": self._run.optimizers,
            "lr_schedulers": [wrapper._scheduler for wrapper in self._run.lr_schedulers],
        }
        parts = {f"{kind}/{index}": id(thing) for kind, things in kinds.items() for index, thing in enumerate(things)}
        return {part: names[identity] for part, identity in parts.items() if identity in names}

    def _held_parts(self) -> dict[str, Part]:
        return {name: self._backend.object_part(thing) for name, thing in held_state(self._live).items()}

    def _settle_settings(self, saved: SavedState, settings: Any, is_unchanged: bool, report: RestoreReport) -> None:
        hyperparameters = list(changes(plain(saved.hyperparameters or {}), plain(self._run.hparams)))
        with self._live.rng.preserved():  # a scheduler's function may draw
            if self._point.is_a_warm_start or not self._point.takes(SETTINGS):
                report.adapted += self._run.built_settings.start_afresh(settings, hyperparameters)
            else:
                report.adapted += self._run.built_settings.reconcile(settings, hyperparameters, is_unchanged)

    def _has_other_hyperparameters(self, manifest: Manifest) -> bool:
        """Return whether the config has changed them. Those that a script makes up may differ at every start."""
        config = self._spec.config
        before = manifest.hyperparameters, manifest.trial.config["hyperparameters"]
        now = config.secrets.hidden_in(self._spec.hparams), config.as_shown()["hyperparameters"]
        return not any(map(are_alike, before, now))

    def _is_built_as_saved(self, saved: SavedState, whatever_the_lengths: bool = False) -> bool:
        """Return whether the code and all that a trial derives its settings from are those of the checkpoint."""
        if (manifest := saved.manifest) is None or "sequencer" not in saved.parts:  # no PyTorchTrial saved it
            return False
        spec, counters, config = self._spec, saved.parts["sequencer"], self._spec.config.as_shown()
        before = {
            "code": manifest.files[CODE_FILE].head_xxh3,
            "inputs": [manifest.hyperparameters, *(manifest.trial.config[key] for key in _READ_BY_TRIALS)],
            "lengths": [counters["total_batches"], counters["epoch_length"], manifest.runtime.ranks],
        }
        now = {
            "code": checksum_of(spec.code_archive),
            "inputs": [spec.config.secrets.hidden_in(spec.hparams), *(config[key] for key in _READ_BY_TRIALS)],
            "lengths": [self._sequencer.total_batches, self._run.epochs.built_length, self._live.ranks.size],
        }
        return are_alike(before, now | {"lengths": before["lengths"]} if whatever_the_lengths else now)
