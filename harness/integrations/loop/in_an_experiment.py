"""A `Loop` in an experiment.

A resumed script runs from its first line, and the loop begins with the epoch that it was in. That epoch's code runs
again up to its batches, on the saved weights and variables. There all state is restored, which undoes its effects.
"""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part
from harness.checkpoint.state.state_map import StateMap
from harness.checkpoint.state.validated_weights import VALIDATED_WEIGHTS
from harness.errors import HarnessError
from harness.integrations.attachment.attachment import Attachment
from harness.integrations.attachment.data.resumable_loader import ResumableLoader
from harness.integrations.attachment.optimizer_settings import OptimizerSettings
from harness.integrations.attachment.resuming import start_from_elsewhere
from harness.integrations.attachment.script_objects import ScriptObjects
from harness.integrations.loop.driver import Driver, Pass
from harness.integrations.loop.for_statements import (
    can_be_passed_over,
    enumerating_from,
    holds_a_result,
    iterates_directly,
)
from harness.integrations.loop.named_state import NamedState, is_an_accelerator
from harness.integrations.loop.reported_weights import ReportedWeights
from harness.integrations.loop.variables import Variables, locals_of, script_frames
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.training.attributes.part import ATTRIBUTES
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.settings.schedules import is_a_scheduler
from harness.training.state.restoring.resume_point import ResumePoint, find_resume_point
from harness.training.state.saving.saver import Saver

_log = logging.getLogger("harness")


def _find_newest(spec: AttemptSpec, groups: ProcessGroups) -> tuple[Path, ResumePoint] | None:
    point = find_resume_point(spec, groups, on_progress=lambda: None)
    return (point.saved.path, point) if point else None


class _VariablesPart(Part):
    """The attributes of the script's objects, among which are its variables."""

    per_rank = is_bookkeeping = True

    def __init__(self, objects: ScriptObjects, variables: Variables) -> None:
        self._attributes = objects.part
        self._variables = variables

    def load(self, saved: Any, loader: Loader) -> Any:
        return self._attributes.load(saved, loader)

    def capture(self) -> Any:
        self._variables.read()
        return self._attributes.capture()

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        restore = self._attributes.match(name, saved, report)

        def apply() -> None:
            restore()
            self._variables.write()

        return apply


class _EpochsGenerators(Part):
    """The random generators as the epoch began, so that its code draws the same again on the way to its batches."""

    per_rank = is_bookkeeping = True

    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None

    def capture(self) -> Any:
        return self.state

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        return lambda: setattr(self, "state", saved)


class ResumingDriver(Driver):
    def __init__(self, state: NamedState, numbers: range, counts_epochs: bool, folder: AttemptFolder) -> None:
        super().__init__(state, numbers, counts_epochs)
        self._attachment = attachment = Attachment(folder, state.device, _find_newest, owner=self)
        if attachment.spec.split_to_score is not None:
            raise HarnessError(
                "A script with a harness.Loop validates in code of its own, which cannot be run without its training. "
                "`harness checkpoint export` gives the weights."
            )
        self._variables = variables = Variables()
        for accelerator in filter(is_an_accelerator, variables.built_values()):
            state.add(accelerator)
        if attachment.starts_from_elsewhere:
            self._start_from_elsewhere()
        unnamed = (each for each in variables.built_values() if isinstance(each, LRScheduler))
        hand_written = (each for each in state.objects if is_a_scheduler(each, state.optimizers))
        schedulers = [*state.schedulers, *hand_written, *unnamed]
        shared = list(state.by_name().values())
        self._settings = OptimizerSettings(attachment, state.optimizers, schedulers, shared)
        others, closed = [*state.schedulers, *state.objects], [*variables.modules, *state.scalers]
        roots = {**state.by_name(), "variables": variables.mirror}
        self._objects = ScriptObjects(attachment, roots, state.models, closed, state.optimizers, others)
        self._attributes = _VariablesPart(self._objects, variables)
        self._epochs_generators = _EpochsGenerators()
        self._reported = ReportedWeights(state, attachment.disown_validation)
        self._depth = len(script_frames())  # of the script's frame that has the loop's `for`
        self._parts: dict[str, Part] = {}  # The saver's map, whose loader may be another in each epoch.
        self._until_restored = contextlib.ExitStack()
        self._may_stop_in_the_pass = self._is_at_the_start = self._has_explained = self._is_in_a_step = False
        self._departure: str | None = None
        self._saved = attachment.resumption.progress if attachment.resumption else None
        attachment.history.epochs, attachment.own_progress = self._epochs, self._progress
        attachment.history.on_validation = self._reported.note_validation
        has_nothing_left = attachment.has_nothing_left([numbers.start, numbers.stop, numbers.step])
        if self._saved is not None:
            self._go_to_the_saved_turn(self._saved, has_nothing_left)

    def _start_from_elsewhere(self) -> None:
        attachment, start = self._attachment, self._attachment.spec.start
        if start is not None and start.keeps_position:
            raise CheckpointError(
                f"{start.path} was not saved by a harness.Loop, so the loop cannot go on from it. Use --warm-start."
            )
        kinds = ("models/", "loose_parameters", "optimizers/")
        parts = {name: part for name, part in self.state.parts(ranks=1).items() if name.startswith(kinds)}
        start_from_elsewhere(attachment.spec, attachment.backend, parts, self.state.by_name(), weights_only=False)

    def _go_to_the_saved_turn(self, saved: dict[str, Any], has_nothing_left: bool) -> None:
        numbers, attachment = self.numbers, self._attachment
        if saved["counts_epochs"] != self.counts_epochs or saved["range"] != [numbers.start, numbers.step]:
            raise CheckpointError(
                f"The loop began at {saved['range'][0]} and is now {numbers}, so it cannot go on where it was. "
                "If the script resumes by itself too, remove that, and let the loop count from its first number."
            )
        self.turn = len(numbers) if has_nothing_left else saved["turn"]
        if self.turn >= len(numbers) or (saved["is_finished"] and self.counts_epochs):
            self._restore(with_data=False)
            self._saved = None
        elif self.counts_epochs:
            early = self.state.weights() | {ATTRIBUTES: self._attributes, "epochs_rng": self._epochs_generators}
            attachment.restore(early, self.state.by_name(), is_last=False)
            self._until_restored.enter_context(enumerating_from(saved["position"], Pass, saved["modules"]))

    def open_loader(self, source: Iterable[Any], first_pass: int) -> ResumableLoader:
        return self._objects.open_loader(source, first_pass)

    def _list_parts(self, with_data: bool) -> dict[str, Part]:
        attachment = self._attachment
        self._parts.clear()
        self._parts |= attachment.parts() | self.state.parts(attachment.ranks.size)
        self._parts |= {"settings": self._settings, "epochs_rng": self._epochs_generators, ATTRIBUTES: self._attributes}
        self._parts[VALIDATED_WEIGHTS] = self._reported
        if self.loader is not None and with_data:
            self._parts |= self.loader.parts("data")
        return self._parts

    def _restore(self, with_data: bool) -> None:
        self._until_restored.close()
        self._attachment.restore(self._list_parts(with_data), self.state.by_name())
        if self.loader is not None and with_data:
            with self._attachment.rng.preserved():
                self._departure = self.loader.catch_up()

    def _begin(self) -> None:
        attachment, loader = self._attachment, self.loader
        if self._saved is not None:
            self._restore(with_data=True)
        turns_left, length = max(len(self.numbers) - self.turn, 0), loader.length if loader else None
        steps_left: int | None = turns_left
        if self.counts_epochs and turns_left:
            steps_left = turns_left * length - loader.position if loader and length else None
        saver = Saver(
            StateMap(self._list_parts(with_data=True), self.state.by_name()), attachment.attempt, attachment.backend
        )
        saver.begin(attachment.resumption.point if attachment.resumption else None)
        attachment.begin(saver, self._objects, self.state.models, steps_left, length, self._departure)

    def _epochs(self) -> float:
        loader = self.loader
        share = loader.position / loader.length if loader and loader.length else 0
        if not self.counts_epochs:
            return loader.pass_index + share if loader else 0
        return self.turn + (share if self.is_in_the_pass else self.has_trained_this_epoch)

    def _progress(self) -> dict[str, Any]:
        return {
            "counts_epochs": self.counts_epochs,
            "range": [self.numbers.start, self.numbers.step],
            "turn": self.turn,
            "position": self.loader.position if self.loader else 0,
            "modules": [frame.f_globals["__name__"] for frame in script_frames()],
        }

    def is_over(self) -> bool:
        return self._attachment.has_begun and self._attachment.is_over

    def begin_epoch(self) -> None:
        rng = self._attachment.rng
        if self._saved is not None and not self._attachment.has_begun:
            assert self._epochs_generators.state is not None
            rng.load_state_dict(self._epochs_generators.state)
        else:
            self._epochs_generators.state = rng.state_dict()

    def before_the_pass(self) -> None:
        self.end_step()
        if self._attachment.has_begun:
            self._list_parts(with_data=True)
        elif self._saved is None or not self._saved["position"]:
            self._begin()
        if self._attachment.has_begun:
            self._attachment.at_point()
        self._may_stop_in_the_pass, self._is_at_the_start = False, True

    def before_the_steps(self) -> None:
        if self.turn < len(self.numbers):
            self._begin()

    def before_a_batch(self, batches: Pass | None = None) -> None:
        loader = self.loader
        if batches is None or loader is None:
            self._attachment.at_point()
        elif self._is_at_the_start:
            self._is_at_the_start, callers = False, script_frames()[self._depth - 1 : -1]
            is_direct = iterates_directly(batches, may_enumerate=True)
            self._may_stop_in_the_pass = is_direct and not any(map(holds_a_result, callers))
            self._explain_if_it_cannot_stop()
            if not self._attachment.has_begun:
                self._begin()
        elif self._may_stop_in_the_pass and loader.position != loader.length:
            self._attachment.at_point()

    def _explain_if_it_cannot_stop(self) -> None:
        if not (self._may_stop_in_the_pass or self._has_explained):
            self._has_explained = True
            _log.warning(
                "Checkpoints and pauses wait for the start of an epoch, since a resume could not put the code that "
                "takes the batches back where it was. To allow them at every batch, write `for batch in "
                "loop.batches(loader):`, with nothing around it but enumerate or a progress bar. Call a function that "
                "does so before any other call in its statement."
            )

    def begin_step(self, batch: Any) -> None:
        self._attachment.count_step()
        self._attachment.note_batch(batch)
        self._reported.begin_step()
        self._is_in_a_step = True

    def end_step(self) -> None:
        if not self._is_in_a_step:
            return
        self._is_in_a_step, frames = False, script_frames()
        self._attachment.note_loss(locals_of(frames[-1]).get("loss") if frames else None)
        if self._objects.is_due_for_a_look():
            self._variables.read()
            self._objects.tracker.look()

    def finish(self, may_exit: bool) -> None:
        self.end_step()
        if not self._attachment.has_begun:
            self._begin()
        self.turn += not may_exit  # The script has left the loop in this turn.
        self.has_trained_this_epoch = self.is_in_the_pass = False
        self._attachment.attempt.is_resumable = may_exit or can_be_passed_over()
        self._attachment.finish(may_exit)

    def close(self) -> None:
        self._until_restored.close()
        self._attachment.close()
        super().close()
