"""One rank's part in one stage of a script's training: it counts the steps, and saves and pauses between them."""

import atexit
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch

from harness.checkpoint.format.file_names import LOOP_PART
from harness.checkpoint.format.lazy_tensor import References
from harness.checkpoint.format.manifest import Progress
from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.part import Part
from harness.checkpoint.stores.local import Storage
from harness.integrations.attachment import script_ranks
from harness.integrations.attachment.endings import record_uncaught_errors
from harness.integrations.attachment.finite_weights import FiniteWeights
from harness.integrations.attachment.limits import Limits
from harness.integrations.attachment.pause_exit import exit_for_a_pause
from harness.integrations.attachment.reporting.report_log import ReportLog, with_a_loss
from harness.integrations.attachment.resuming import FindNewest, Resumption
from harness.integrations.attachment.stages import Stage
from harness.integrations.attachment.step_records import StepRecords
from harness.integrations.core.train import in_jsons_types
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.events import SCORES, CheckpointSaved, Event, Replanned, ScriptReported, Started
from harness.protocol.log_lines import log_to_stderr
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.rank_folder import RankEnding
from harness.seeds import derive_seed
from harness.training.backends.single import SingleProcess
from harness.training.data.loader_workers import end_leftover_workers, start_workers_for_each_pass
from harness.training.device.determinism import Determinism
from harness.training.distributed.network import own_node
from harness.training.reporting.attempt import Attempt
from harness.training.reporting.failures import NotFinite
from harness.training.state.rng import GlobalRng, RngState

if TYPE_CHECKING:
    from harness.integrations.attachment.script_objects import ScriptObjects

_log = logging.getLogger("harness")


class Saves(Protocol):
    """What writes a stage's checkpoints, in our format or in a library's."""

    def save(self, progress: Progress, reason: str, is_last: bool = False) -> None: ...
    def safety_checkpoint_is_due(self) -> bool: ...
    def lost_the_last_save(self) -> bool: ...
    def finish(self) -> None: ...


class _StagesAttempt(Attempt):
    stage = Stage()
    is_resumable = True  # whether the stage could go on from the checkpoints that it saves from now on
    unvalidated: frozenset[int] = frozenset()  # the steps whose validation was of other weights than their checkpoint's

    def emit(self, event: Event) -> None:
        if isinstance(event, CheckpointSaved) and self.rank == 0:
            self.stage.claim(self.folder, event.uuid, self.is_resumable)
            event = dataclasses.replace(event, takes_validation=event.batches not in self.unvalidated)
        super().emit(event)


class Attachment:
    """Every rank makes one, and calls its methods at the same places.

    A stage goes through `restore` if it has a `resumption`, and then `begin`. For each step it calls `at_point`,
    `note_batch`, `count_step` and `note_loss`. It ends with `finish`, and in any case with `close`.
    """

    def __init__(self, folder: AttemptFolder, device: torch.device, find_newest: FindNewest, owner: object) -> None:
        self._error_hook = record_uncaught_errors(folder)
        self.has_begun = self._is_finished = False
        self.spec = spec = AttemptSpec.read(folder.spec)
        self.limits = Limits.of(spec)
        groups = script_ranks.groups_of_the_script(spec)
        self.ranks = ranks = groups.runtime
        log_to_stderr(ranks.rank)
        self.backend, self.rng = SingleProcess(device, groups), GlobalRng(device)
        if spec.reseeds:  # A trainer seeds itself with a constant, which would make all repeats alike.
            self.rng.seed(derive_seed(torch.initial_seed(), "repeat", spec.seed))
        self.attempt = attempt = _StagesAttempt(folder, spec, ranks.rank, is_watched=False)
        self.stage = attempt.stage = ranks.broadcast(Stage.next_in(folder))
        if self.stage.number:
            folder.mark(Mark.TRAINS_AGAIN)
        if groups.files.is_direct:
            Storage(spec.storage).check_writable()
        self.resumption = Resumption.find(folder, spec, self.stage, groups, find_newest)
        self._is_superseded = self.stage.is_superseded(folder, spec.checkpoints)
        self.history = ReportLog(folder, spec, self.stage, attempt.emit, ranks.rank)
        self.history.owner = owner
        self.history.is_muted = self.resumption is not None or self._is_superseded
        self.own_progress: Callable[[], dict[str, Any]] = dict  # what the kind of loop adds to the part `loop`
        self._length: object = None
        self.data_seed = data_seed(self.stage.number)
        if self.resumption is not None:  # The script may seed itself from the clock.
            seeds = self.resumption.progress["data_seeds"]
            self.data_seed = seeds[ranks.rank] if ranks.rank < len(seeds) else self.data_seed
        self._data_seeds = ranks.allgather(self.data_seed)
        self._next_poll = 0.0
        self._undo = contextlib.ExitStack()
        self._determinism = Determinism(attempt, ranks, device)
        self._take_over_the_process()

    def _take_over_the_process(self) -> None:
        self._undo.callback(self._determinism.close)
        self._undo.enter_context(self.attempt.pausing_on_signals())
        self._undo.callback(self.history.plots.close)
        self._undo.callback(setattr, ReportLog, "current", None)
        ReportLog.current = self.history
        start_workers_for_each_pass()
        atexit.register(end_leftover_workers)
        for mark in (Mark.STOPS_ITSELF, Mark.ATTACHED):
            self.attempt.folder.mark(mark)

    @property
    def starts_from_elsewhere(self) -> bool:
        """Whether the stage is to begin with the experiment's initial checkpoint, which no such loop has saved."""
        return self.spec.start is not None and self.resumption is None and not self.stage.number

    def has_nothing_left(self, length: object) -> bool:
        """Note the script's own length, in any form. Return whether the stage had finished, and is no longer now."""
        if self.spec.split_to_score is not None:
            return True
        searcher = self.spec.config.searcher
        self._length = repr([length, self.limits.steps, self.limits.epochs, searcher.patience, searcher.min_delta])
        if (resumption := self.resumption) is None or not resumption.progress["is_finished"]:
            return False
        return self._is_superseded or resumption.progress["length"] == self._length

    def parts(self) -> dict[str, Part]:
        return {"rng": RngState(self.rng), LOOP_PART: ObjectState(self, per_rank=True, is_bookkeeping=True)}

    def state_dict(self) -> dict[str, Any]:
        history, searcher = self.history, self.spec.config.searcher
        return self.own_progress() | {
            "stage": self.stage.number,
            "steps": history.steps,
            "reports": history.reports,
            "best": history.best,
            "has_validated": history.has_validated,
            "validated": history.validated,
            "ranking": [searcher.metric, searcher.smaller_is_better],
            "length": self._length,
            "is_finished": self._is_finished,
            "data_seeds": self._data_seeds,
            "conditions": self.backend.conditions(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.resumption is not None
        history, searcher = self.history, self.spec.config.searcher
        history.steps, history.reports, history.has_validated = state["steps"], state["reports"], state["has_validated"]
        ranks_alike = state["ranking"] == [searcher.metric, searcher.smaller_is_better]
        history.best = state["best"] if ranks_alike and self.resumption.point.start is None else None
        history.validated = searcher.resumed_validations(state["validated"], state["best"], ranks_alike)

    def restore(self, parts: Mapping[str, Part], references: References, is_last: bool = True) -> None:
        assert self.resumption is not None
        self.resumption.restore(self.spec, self.backend, parts, references, is_last)

    def begin(
        self,
        saves: Saves,
        objects: "ScriptObjects",
        models: Sequence[torch.nn.Module],
        steps_left: int | None,
        epoch_length: int | None,
        departure: str | None = None,
    ) -> None:
        """Announce the position. `departure` says why the stage does not go on exactly, if it does not."""
        history, resumption = self.history, self.resumption
        if resumption is not None:
            departure = objects.accept_restored() or departure
        self._saves, self._objects, self._weights = saves, objects, FiniteWeights(models, self.ranks)
        self._undo.callback(saves.finish)
        self._undo.enter_context(self._determinism.training())
        if self.spec.config.reproducibility.deterministic_kernels:
            script_ranks.keep_the_order_of_sums(models, self.ranks)
        own_end = None if steps_left is None else history.steps + steps_left
        history.total_steps = self.limits.total_steps(own_end, epoch_length)
        if own_end and history.total_steps != own_end and self.spec.dry_run is None:
            _log.info("The searcher ends training at step %s of the script's %d.", history.total_steps, own_end)
        is_its_own = resumption is not None and resumption.point.start is None
        if not self._is_superseded:
            self._announce(resumption.folder.name if resumption and is_its_own else None, epoch_length)
        self._saved_at = (history.steps, history.reports) if is_its_own or not resumption else None
        self._periods = self.limits.periods_in(history.steps, history.epochs())
        self._records = StepRecords(self.attempt, self.ranks, history.steps)
        self._undo.callback(self._records.close)
        if not self._is_superseded:
            self._records.begin(resumption is not None, self._change_of_conditions() or departure)
        if not self.has_begun:
            self._undo.callback(self._make_way_for_the_next_stage)
        history.is_muted, self.has_begun, self._error_hook.steps = self._is_superseded, True, history.steps

    def _announce(self, uuid: str | None, epoch_length: int | None) -> None:
        history = self.history
        if uuid is None and self.stage.number:  # The stage before it has announced the attempt.
            self.attempt.emit(Replanned(history.total_steps, epoch_length))
            return
        self.attempt.emit(Started(uuid, history.steps, history.reports, history.total_steps, epoch_length))
        if self.ranks.rank == 0:
            history.plots.supersede(history.steps + 1 if uuid or (self.spec.branch and self.resumption) else 0)

    def _change_of_conditions(self) -> str | None:
        before, now = self.resumption.progress["conditions"] if self.resumption else {}, self.backend.conditions()
        changed = (name for name in before if before[name] != now.get(name, before[name]))
        return next((f"the {name} was {before[name]} and is now {now[name]}" for name in changed), None)

    @property
    def is_over(self) -> bool:
        """Whether the config's length or patience is used up, so that training has to end. This is a collective."""
        return self.has_plateaued() or self.limits.are_reached(self.history.steps, self.history.epochs())

    def has_plateaued(self) -> bool:
        has_patience = self.spec.config.searcher.patience is not None
        return has_patience and script_ranks.any_rank_has([self.history.has_plateaued()], self.ranks)[0]

    def note_batch(self, batch: Any) -> None:
        """Take note of a batch of the coming step."""
        self._records.note_batch(batch)

    def count_step(self) -> None:
        self.history.flush(may_be_held=True)
        self.history.steps = self._error_hook.steps = self.history.steps + 1

    def note_loss(self, loss: Any) -> None:
        """Take note of the loss of the step that was last counted, or of None if that is not known."""
        self._records.note_loss(loss)

    def end_step(self, loss: Any) -> None:
        """Count a step that is over and note its loss, for a loop that learns of a step only then."""
        self.count_step()
        self.note_loss(loss)
        if self._objects.is_due_for_a_look():
            self._objects.tracker.look()

    def at_point(self, is_mid_step: bool = False) -> None:
        """Save if a checkpoint is due, and leave the script with SystemExit if it is to pause.

        In the middle of a step, it does so only for a validation, whose weights the checkpoint has to hold.
        """
        history, requests = self.history, self.attempt.requests
        history.flush(may_be_held=not self.is_over)
        if (now := time.monotonic()) >= self._next_poll:
            self._next_poll = now + self.attempt.poll_seconds
            self.attempt.poll(history.steps)
            self._records.write()
            requests.safety_checkpoint = self.spec.dry_run is None and self._saves.safety_checkpoint_is_due()
        own = requests.pause, requests.safety_checkpoint, history.is_held, history.wants_checkpoint, self._has_news()
        pauses, is_due, is_held, was_validated, has_news = script_ranks.any_rank_has(own, self.ranks)
        periods = self._periods if is_mid_step else self.limits.periods_in(history.steps, history.epochs())
        has_passed_a_period, self._periods = periods > self._periods, periods
        if self.spec.dry_run is not None and self.spec.dry_run.pauses and has_passed_a_period:
            pauses |= self.resumption is None
        pauses |= self.spec.trunk_until is not None and history.steps >= self.spec.trunk_until
        if is_held or (pauses and not is_mid_step):
            if has_news or self._saves.lost_the_last_save():
                self._save("validation" if was_validated else "pause", is_last=True)
            self._pause()
        elif was_validated:
            self._save("validation")
        elif has_news and not is_mid_step and (has_passed_a_period or is_due):
            self._save("period" if has_passed_a_period else "safety")
        self._determinism.before_batch(self.rng)

    def disown_validation(self) -> None:
        """Keep this step's validation from its checkpoint, which will not have the weights that were validated."""
        self.attempt.unvalidated |= {self.history.steps}
        _log.info(
            "The weights changed after the validation at step %d, so its checkpoint has no metrics.", self.history.steps
        )

    def _has_news(self) -> bool:
        return self._saved_at != (self.history.steps, self.history.reports)

    def _save(self, reason: str, is_last: bool = False) -> None:
        history = self.history
        if self._is_superseded:
            return
        try:
            self._weights.check(history.steps)
        except NotFinite as error:  # It is recorded here, since a script may catch what it does not know.
            self.attempt.folder.rank(self.ranks.rank).write_ending(self.attempt.ending_for(error))
            raise
        self._records.settle()
        self._determinism.announce()
        self._objects.part.is_thorough |= is_last
        self._saves.save(Progress(batches=history.steps, epochs=int(history.epochs())), reason, is_last)
        self._objects.part.announce()
        self._saved_at = history.steps, history.reports
        history.wants_checkpoint = self.attempt.requests.safety_checkpoint = False

    def _pause(self) -> NoReturn:
        self.attempt.poll(self.history.steps, is_last=True)
        self.attempt.folder.rank(self.ranks.rank).note_pause("held" if self.history.is_held else "paused")
        self._leave()

    def _leave(self) -> NoReturn:
        """End the script before what follows its training. A launcher kills the other ranks, so wait for them."""
        self.ranks.allgather(None)
        self.close()
        exit_for_a_pause(self.attempt.folder, own_node(self.spec))

    def finish(self, may_exit: bool = True) -> None:
        """Save the finished stage. If a pause is due by now, it comes first, so that what follows runs only once."""
        history, self._is_finished = self.history, True
        history.flush(may_be_held=False)
        if history.has_plateaued():
            _log.info("Stopping early, since %s.", self.spec.config.searcher.plateau_message)
        was_finished = self.resumption is not None and self.resumption.progress["is_finished"]
        if any(self.ranks.allgather(self._has_news())) or not was_finished:
            self._save("end", is_last=True)
        self.attempt.poll(history.steps, is_last=True)
        pauses = any(self.ranks.allgather(self.attempt.requests.pause))
        if may_exit and (self.spec.dry_run or self.spec.trunk_until):
            self._leave_as_completed()
        if may_exit and pauses:
            history.is_held = False
            self._pause()
        self.attempt.folder.mark(Mark.FINISHED)
        self.close()

    def report_scores(self, metrics: Mapping[str, Any]) -> NoReturn:
        """Hand `harness evaluate` its result, and end the script."""
        values = with_a_loss(in_jsons_types(metrics), self.spec.config.searcher)
        self.attempt.emit(ScriptReported(SCORES, self.history.steps, values, is_first=True))
        self._leave_as_completed()

    def _leave_as_completed(self) -> NoReturn:
        self.attempt.folder.rank(self.ranks.rank).write_ending(RankEnding("completed"))
        self._leave()

    def _make_way_for_the_next_stage(self) -> None:
        """A script may catch an exception and train again. That must not be taken for this stage."""
        history = self.history
        if self.ranks.rank == 0:
            following = Stage(
                self.stage.number + 1, history.steps, history.reports, history.best, history.has_validated
            )
            following.make_next_in(self.attempt.folder)

    def close(self) -> None:
        self._undo.close()


def data_seed(stage: int) -> int:
    """Return the seed of a stage's data. It follows the script's own seed, as the data did before."""
    return derive_seed(torch.initial_seed(), "data", stage)
