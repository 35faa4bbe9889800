"""The parts of a restore that depend on the live trial: its hooks, its names, and its place in the data."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.restore.pairing import under_live_names
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.hook_view import EXTRAS, edit_through_hook_view
from harness.checkpoint.state.state_map import BEFORE_CLOSING, Plan, StateMap
from harness.protocol.spec import AttemptSpec
from harness.training.data.stream import TrainingStream
from harness.training.live_trial import LiveTrial
from harness.training.reporting.reporter import supersede_tensorboard
from harness.training.sequencer import WorkloadSequencer
from harness.training.settings.records import changes, plain
from harness.training.settings.trial_settings import SETTINGS, TrialSettings
from harness.training.state.reshard import Regrouping
from harness.training.state.resume_point import (
    ResumePoint,
    changed_circumstances,
    is_built_as_it_was_saved,
    was_given_other_hyperparameters,
)

_log = logging.getLogger("harness")


class Restorer:
    def __init__(
        self,
        live: LiveTrial,
        state: StateMap,
        sequencer: WorkloadSequencer,
        stream: TrainingStream,
        settings: TrialSettings,
        origin: ResumePoint,
    ) -> None:
        self._live = live
        self._state = StateMap({n: part for n, part in state.parts.items() if origin.takes(n)}, state.references)
        self._sequencer = sequencer
        self._stream = stream
        self._settings = settings
        self._origin = origin
        self._loader = Loader(live.run.backend.device, state.references, origin.trusts_pickle)

    def match(self, saved: SavedState, spec: AttemptSpec) -> Plan:
        origin, batches, total = self._origin, self._live.run.initial_batch, self._sequencer.total_batches
        if origin.start is not None and batches > total:
            raise CheckpointError(
                f"{saved.path} is at batch {batches}, past searcher.max_length ({total} batches). "
                "Raise max_length, or count from 0 with --warm-start."
            )
        is_unchanged = is_built_as_it_was_saved(saved, spec, self._live.run, total)
        # Going on past an old end undoes what only that end called for.
        undoes_closing = origin.is_exact and total > batches
        Regrouping(saved, self._live, self._stream, origin.takes).take_own_parts(undoes_closing)
        closing = {name.removeprefix(BEFORE_CLOSING): value for name, value in saved.of_kind("before_closing").items()}
        saved.parts = {name: value for name, value in saved.parts.items() if not name.startswith(BEFORE_CLOSING)}
        self._run_hooks(saved)
        record = saved.parts.get(SETTINGS)
        saved.parts = {name: value for name, value in saved.parts.items() if origin.takes(name)}
        if undoes_closing:
            saved.parts |= closing
        parts = saved.parts if origin.start is None else under_live_names(saved, self._state, self._attributes())
        parts = self._live.backend.for_restoring(parts)
        plan = self._state.match(parts, self._loader, saved.path, origin.is_exact, origin.is_a_warm_start)
        plan.steps.append(functools.partial(self._settle_settings, saved, record, is_unchanged, plan.report))
        if self._live.ranks.rank >= max(len(saved.own_parts), 1):  # rank 0's report covers these
            plan.report.missing = [name for name in plan.report.missing if not name.startswith(("rng", "reducers/"))]
        if not origin.is_exact:
            plan.steps.append(functools.partial(self._sequencer.start_at, batches))
            plan.steps.append(functools.partial(self._stream.start_after, batches))
        elif origin.start is not None:
            plan.steps.append(self._sequencer.adopt)
        elif closing and parts["sequencer"]["reported_at"] < batches:
            plan.steps.append(functools.partial(supersede_tensorboard, self._live.run, batches))
        if was_given_other_hyperparameters(saved, spec):
            plan.steps.append(self._sequencer.report_before_training)
        return plan

    def _settle_settings(self, saved: SavedState, record: Any, is_unchanged: bool, report: RestoreReport) -> None:
        hyperparameters = list(changes(plain(saved.hyperparameters or {}), plain(self._live.run.hparams)))
        with self._live.rng.preserved():  # a scheduler's function may draw
            if self._origin.is_a_warm_start or not self._origin.takes(SETTINGS):
                report.adapted += self._settings.start_afresh(record, hyperparameters)
            else:
                report.adapted += self._settings.reconcile(record, hyperparameters, is_unchanged)

    def report(self, saved: SavedState, report: RestoreReport, spec: AttemptSpec) -> None:
        origin, run = self._origin, self._live.run
        if origin.start is None:
            _log.info("Resuming at batch %d from %s", run.initial_batch, saved.path)
        else:
            source = origin.position(run).source
            _log.info("Starting at batch %d (%s) from %s (%s)", run.initial_batch, source, saved.path, saved.layout)
            _log.info("Restored: %s.", ", ".join(report.restored))
        if lost := 0 if origin.is_exact else run.initial_batch % run.aggregation_frequency:
            _log.warning("The next optimizer step lacks the gradients of %d batches, which were not saved.", lost)
        circumstances = changed_circumstances(origin.saved, spec, run) if origin.is_exact else ()
        for caveat in (*saved.notes, *report.caveats(), *circumstances):
            _log.warning("%s", caveat)

    def _run_hooks(self, saved: SavedState) -> None:
        callbacks = self._live.callbacks
        if callbacks.any_overrides("on_checkpoint_load_start"):

            def hooks(view: dict[str, object]) -> None:
                view.update(self._loader.load(view))
                callbacks.call("on_checkpoint_load_start", view)

            saved.parts = edit_through_hook_view(self._live.backend.for_restoring(saved.parts), hooks)
            if saved.layout in ("trial-harness", "Determined"):  # there, only hooks add keys
                saved.parts.pop(EXTRAS, None)

    def _attributes(self) -> dict[str, str]:
        run = self._live.run
        names = {id(value): name for name, value in reversed(vars(self._live.trial).items())}
        kinds: dict[str, Sequence[object]] = {
            "models": run.models,
            "optimizers": run.optimizers,
            "lr_schedulers": [wrapper._scheduler for wrapper in run.lr_schedulers],
        }
        parts = {f"{kind}/{index}": id(thing) for kind, things in kinds.items() for index, thing in enumerate(things)}
        return {part: names[identity] for part, identity in parts.items() if identity in names}
