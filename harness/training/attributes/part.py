"""A trial's plain attributes, as a part of its state map."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part
from harness.config.secrets import Secrets, names_a_credential
from harness.text import abbreviate, byte_size
from harness.training.attributes.kinds import EXCLUSIONS, Kind, attributes_of, kind_of
from harness.training.attributes.old_data import without_old_data
from harness.training.attributes.tracker import AttributeTracker, Changes
from harness.training.attributes.watch import size_of
from harness.training.callbacks import overrides
from harness.training.state.restoring.new_inputs import NewInputs
from harness.training.state.restoring.resume_point import ResumePoint
from trial_api import PyTorchCallback, PyTorchTrial
from trial_api._runtime import Run, parameters_of

ATTRIBUTES = "attributes"  # the name of its part of the state

_log = logging.getLogger("harness")
_WORTH_MENTIONING_BYTES = 16 << 20


def track(
    trial: PyTorchTrial,
    run: Run,
    callbacks: Mapping[str, PyTorchCallback],
    data_roots: Mapping[str, object],
    secrets: Secrets,
    hashes_large_values: bool = True,
) -> AttributeTracker:
    """Begin to track the trial's objects. Their roots have the names of the parts that they belong to."""
    schedulers = [wrapper._scheduler for wrapper in run.lr_schedulers]
    roots = {
        **data_roots,
        **{f"models/{index}": each for index, each in enumerate(run.models)},
        **{f"optimizers/{index}": each for index, each in enumerate(run.optimizers)},
        **{f"lr_schedulers/{index}": each for index, each in enumerate(schedulers)},
        **{f"objects/{name}": each for name, each in run.objects.items()},
        **{f"reducers/{index}": each.reducer for index, each in enumerate(run.reducers)},
        "trial": trial,
        **{f"callbacks/{name}": each for name, each in callbacks.items()},
    }
    saved = [*saved_with([*run.models, *run.objects.values()], run.optimizers), run.precision.scaler]
    with_state = [each for each in callbacks.values() if overrides(each, PyTorchCallback, "state_dict")]
    wrapped = [*run.saved_objects(), *with_state]
    return AttributeTracker(roots, run.backend.device, secret_test(secrets), saved, wrapped, hashes_large_values)


def saved_with(things: Sequence[object], optimizers: Sequence[torch.optim.Optimizer]) -> list[object]:
    """Return the objects whose values are saved with those modules, generators and optimizers."""
    modules = [each for each in things if isinstance(each, Module)]
    saved: list[object] = [part for m in modules for part in (*m.modules(), *m.parameters(), *m.buffers())]
    saved += [each for each in things if kind_of(each) is Kind.GENERATOR]
    return [*saved, *parameters_of(*optimizers), *_state_of_optimizers(optimizers)]


def secret_test(secrets: Secrets) -> Callable[[str], bool]:
    """Return a function that tells whether a text holds one of those secrets, or a credential of the environment."""
    variables = Secrets((name, value) for name, value in os.environ.items() if names_a_credential(name))
    return functools.partial(_is_secret, [secrets, variables])


def _is_secret(known: list[Secrets], text: str) -> bool:
    return any(secrets.are_surely_in(text) for secrets in known)


def _state_of_optimizers(optimizers: Sequence[object]) -> Iterator[object]:
    """Yield these optimizers and those that they hold, each with all in its `state` and its `param_groups`."""
    pending, seen = list(optimizers), set()
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, list | tuple | dict):
            pending += thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, torch.optim.Optimizer) or any(thing is each for each in optimizers):
            attributes = dict(attributes_of(thing))
            yield from (thing, *_all_within([attributes.pop(name, None) for name in ("state", "param_groups")]))
            pending += attributes.values()


def _all_within(container: Any) -> Iterator[object]:
    for item in container.values() if isinstance(container, dict) else container:
        yield item
        yield from _all_within(item) if isinstance(item, list | dict) else ()


class AttributesPart(Part):
    per_rank = is_bookkeeping = loads_its_own_tensors = True

    def __init__(self, tracker: AttributeTracker, models: Sequence[Module]) -> None:
        self.tracker = tracker
        self.new_inputs = NewInputs()
        self._takes: Callable[[str], bool] = lambda root: True
        self.is_thorough = True  # whether the next capture hashes all large values, whatever that costs
        self.departure: str | None = None  # why the restored attributes are not those that training had left
        self._is_a_new_rank = False  # If it is true, what is restored was rank 0's.
        self._models = models
        self._lazy = {id(weight) for model in models for weight in model.parameters() if is_lazy(weight)}
        self._built_parameters = self._parameter_names()
        self._restored: Changes = {}
        self._has_validated = False
        self._announced: set[str] = set()
        self._sizes: dict[str, int] = {}

    def prepare_for(self, point: ResumePoint, rank: int, suits_the_data: Callable[[str], bool]) -> None:
        """Decide which roots to restore. Away from the saved position, attributes go only with a part that is taken."""

        def takes(root: str) -> bool:
            goes_with_a_part = root.startswith(("models/", "optimizers/", "lr_schedulers/", "objects/"))
            return (point.is_exact or (goes_with_a_part and point.takes(root))) and suits_the_data(root)

        self._takes, self._is_a_new_rank = takes, rank >= len(point.saved.own_parts)
        self.tracker.is_trusted = point.trusts_pickle

    def _parameter_names(self) -> set[str]:
        """Return each parameter's name with its shape, which a lazy layer's is not known to have yet."""
        return {
            f"models/{index}/{name}" + ("" if id(weight) in self._lazy else str(list(weight.shape)))
            for index, model in enumerate(self._models)
            for name, weight in model.named_parameters()
        }

    def capture(self) -> dict[str, Any]:
        tracker = self.tracker
        tracker.look()
        tracker.release_dropped()
        changes = tracker.capture(thorough=self.is_thorough)
        self._sizes = {root: size_of(each, levels=8).nbytes for root, each in changes.items()}
        lost = [each.label for each in tracker.omissions.values() if each.spoils_a_resume]
        state = {"changes": changes, "set_up": tracker.set_up.state_dict(tracker.is_secret), "lost": sorted(set(lost))}
        return {key: value for key, value in state.items() if value}

    def load(self, saved: Any, loader: Loader) -> Any:
        changes = {root: each for root, each in saved.get("changes", {}).items() if self._takes(root)}
        return super().load(saved | {"changes": changes}, loader)

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        changes = saved["changes"]
        if self._is_a_new_rank:
            changes = {root: self._for_a_new_rank(each) for root, each in changes.items() if "reducers/" not in root}

        def apply() -> None:
            tracker = self.tracker
            if report.is_same_trial and "lost" in saved:
                self.departure = f"{abbreviate(saved['lost'])} could not be saved, and starts afresh"
            tracker.set_up.load_state_dict(saved.get("set_up", {}))
            self._restored = without_old_data(changes, tracker, self.new_inputs)
            tracker.note_loaded(self._restored)
            if misfits := tracker.load_state_dicts(self._restored) + tracker.restore(self._restored):
                report.unused.append(abbreviate(misfits, 4))
                if report.is_same_trial:
                    self.departure = f"the saved {abbreviate(misfits)} has no place in what the trial now builds"

        return apply

    def _for_a_new_rank(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Leave out rank 0's generators, from which this rank would draw the same numbers."""
        generators = {node.path for node in self.tracker.inventory.generators()}
        contents = {path: each for path, each in changes.get("contents", {}).items() if path not in generators}
        return changes | {"contents": contents}

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Wrap a hook that runs in every process. What it resets of the restored state is restored again."""
        with self.tracker.setting_up():
            yield
        self.tracker.restore(self._restored)

    def validating(self) -> contextlib.AbstractContextManager[None]:
        """Wrap a validation. The first one shows what validating sets up, and what its dataset caches."""
        has_validated, self._has_validated = self._has_validated, True
        return contextlib.nullcontext() if has_validated else self.tracker.validating()

    def announce(self) -> None:
        """Name in the log, once each, what the last capture has left out."""
        new = [each for name, each in self.tracker.omissions.items() if name not in self._announced]
        self._announced.update(self.tracker.omissions)
        self.is_thorough = False
        for each in new:
            if each.spoils_a_resume:
                _log.warning(
                    "%s changes during training and cannot be saved, since %s. A resume would start it afresh, and "
                    "would not be exact. Keep that state in a plain value of its own, or give it a state_dict.",
                    *(each.label, each.reason),
                )
        by_reason: dict[str, list[str]] = {}
        for each in new:
            if not each.is_lost_state:
                by_reason.setdefault(each.reason, []).append(each.label)
        if by_reason:
            listed = "; ".join(f"{abbreviate(list(dict.fromkeys(v)), 6)} ({k})" for k, v in by_reason.items())
            _log.info("Checkpoints leave these out, so each process has to set them up again: %s.", listed)
        if changed := self._parameter_names() ^ self._built_parameters:
            _log.warning(
                "The model's parameters are not those that __init__ built (%s). A resume will fail.", min(changed)
            )
            self._built_parameters ^= changed
        for root, size in self._sizes.items():
            if size > _WORTH_MENTIONING_BYTES and root not in self._announced:
                self._announced.add(root)
                _log.info(
                    "Attributes of %s that training has changed add %s to each checkpoint. List any that is only a "
                    "cache in its owner's %s.",
                    *(root, byte_size(size), EXCLUSIONS),
                )
