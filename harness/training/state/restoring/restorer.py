"""Restores a checkpoint into the state map of any training loop."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.saved_state import SavedPosition, SavedState
from harness.checkpoint.restore.leftovers import Leftovers
from harness.checkpoint.restore.pairing import under_live_names
from harness.checkpoint.restore.preloading import preload
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import Plan, StateMap
from harness.checkpoint.state.validated_weights import as_validated
from harness.protocol.spec import AttemptSpec
from harness.training.backends.single import SingleProcess
from harness.training.state.restoring.reshard import Resharder, split_off_before_closing
from harness.training.state.restoring.resume_point import ResumePoint

_log = logging.getLogger("harness")


class Restorer:
    """A loop that has hooks, or parts to merge across ranks, overrides the methods at the end."""

    def __init__(self, state: StateMap, spec: AttemptSpec, backend: SingleProcess, point: ResumePoint) -> None:
        self._state = StateMap({n: part for n, part in state.parts.items() if point.takes(n)}, state.references)
        self._spec = spec
        self._backend = backend
        self._point = point
        self._loader = Loader(backend.device, state.references, point.trusts_pickle)

    def restore(self, position: SavedPosition) -> None:
        """Match, apply and report the resume point's checkpoint. This is a collective."""
        saved = self._point.saved
        with self._backend.process_groups.files.reading():
            plan = self.match(saved)
            self.apply(plan)
        self.report(saved, plan.report, position)

    def match(self, saved: SavedState, undoes_closing: bool = False) -> Plan:
        """Return a plan that is known to fit. This rearranges `saved`, and changes no live object."""
        point = self._point
        if point.is_weights_only:
            saved.parts = as_validated(saved.parts)
        leftovers = Leftovers(saved, self._state, self._attribute_names(), point.is_exact, point.is_a_warm_start)
        if saved.manifest is None and not point.is_weights_only:
            leftovers.look_beside(point.trusts_pickle)
        self._reshard(saved, Resharder(saved, self._backend, point.takes, undoes_closing))
        saved.parts, before_closing = split_off_before_closing(saved.parts)
        self._edit(saved)
        saved.parts = {name: value for name, value in saved.parts.items() if point.takes(name)}
        if undoes_closing:
            saved.parts |= before_closing
        parts = saved.parts if point.start is None else under_live_names(saved, self._state, self._attribute_names())
        held = dict if point.is_weights_only else self._held_parts
        parts = self._backend.for_restoring(leftovers.share_out(parts, held))
        if not point.is_weights_only:
            leftovers.raise_refusals(is_a_new_trial=point.start is not None)
        state = StateMap({**self._state.parts, **leftovers.taken_by_held}, self._state.references)
        plan = state.match(
            parts, self._loader, saved.path, point.is_exact, point.is_a_warm_start, point.is_weights_only
        )
        if self._backend.distributed.rank >= max(len(saved.own_parts), 1):  # rank 0's report covers these
            plan.report.missing = [name for name in plan.report.missing if not name.startswith(("rng", "reducers/"))]
        return plan

    def apply(self, plan: Plan) -> None:
        """Carry out the plan. If the resume point is not verified yet, this may raise DamagedCheckpoint."""
        if self._point.start is None and not self._backend.is_lazy:
            preload(plan.destinations(), self._point.buffer)
        plan.apply()

    def report(self, saved: SavedState, report: RestoreReport, position: SavedPosition) -> None:
        batch, source = position.count, position.source
        if self._point.start is None:
            _log.info("Resuming at batch %d from %s", batch, saved.path)
        else:
            _log.info("Starting at batch %d (%s) from %s (%s)", batch, source, saved.path, saved.layout)
            _log.info("Restored: %s.", ", ".join(report.restored))
        caveats = [*saved.notes, *report.caveats()]
        if self._point.is_exact and saved.manifest is not None:
            caveats += self._changes_since(saved.manifest)
        for caveat in caveats:
            _log.warning("%s", caveat)

    def _changes_since(self, manifest: Manifest) -> Iterator[str]:
        for name, (before, now) in self._conditions(manifest).items():
            if before != now:
                yield f"The {name} was {before} and is now {now}, so results may differ from an uninterrupted run's."
        hparams = self._spec.config.secrets.hidden_in(self._spec.hparams)  # as a manifest has them
        for name in manifest.hyperparameters | hparams:
            before, now = (json.dumps(values.get(name)) for values in (manifest.hyperparameters, hparams))
            if before != now:
                yield f"Hyperparameter {name} was {before} and is now {now}."

    def _conditions(self, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
        """Return what an exact resume depends on, each as it was saved and as it is now."""
        before, backend = manifest.runtime, self._backend
        saved = {
            "number of ranks": before.ranks,
            "device": before.device,
            "thread count": before.threads,
            "torch version": before.torch,
            **before.conditions,
        }
        now = backend.conditions()
        conditions: dict[str, tuple[Any, Any]] = {name: (saved[name], now[name]) for name in saved if name in now}
        if before.ranks > 1 and backend.distributed.size > 1:
            conditions["backend"] = before.backend, backend.name
        if before.backend == backend.name:
            conditions["mesh"] = manifest.trial.config["runtime"].get("mesh"), self._spec.config.runtime.mesh
        return conditions

    def _reshard(self, saved: SavedState, resharder: Resharder) -> None:
        resharder.take_own_parts(mergers={})

    def _edit(self, saved: SavedState) -> None:
        """Change this rank's saved parts before they are matched."""

    def _attribute_names(self) -> dict[str, str]:
        """Return what the user's code calls each part, which helps to pair another tool's entries with them."""
        return {}

    def _held_parts(self) -> dict[str, Part]:
        """Return what the user's code holds outside the state map, and another tool may have saved."""
        return {}
