"""One call of `Trainer.train`, attached.

The Trainer loads its own files and runs its own loop. Each step's batches come from our loader, and a checkpoint is
taken or restored just before they are fetched, where logging, evaluation and the script's own save are all done.
"""

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from harness.checkpoint.state.models import ModelModes, ModelWeights, RankBuffers
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import StateMap
from harness.errors import HarnessError
from harness.integrations.attachment.attachment import Attachment
from harness.integrations.attachment.data.resumable_loader import ResumableLoader
from harness.integrations.attachment.optimizer_settings import OptimizerSettings
from harness.integrations.attachment.resuming import start_from_elsewhere
from harness.integrations.attachment.script_objects import ScriptObjects
from harness.integrations.trainers.library_checkpoints import LibrarySaver, find_newest, path_to_resume_from
from harness.integrations.trainers.patching import replaced, wrapped
from harness.integrations.trainers.transformers import output_dir, saving
from harness.integrations.trainers.transformers.hooks import without_times
from harness.protocol.attempt_folder import AttemptFolder
from harness.training.attributes.inventory import VALIDATION
from harness.training.attributes.kinds import EXCLUSIONS, excluded_by
from harness.training.attributes.part import ATTRIBUTES

_Method = Callable[..., Any]


class AttachedTraining:
    _loader: ResumableLoader

    def __init__(self, trainer: Any, folder: AttemptFolder) -> None:
        self._trainer = trainer
        self._attachment = Attachment(folder, trainer.args.device, find_newest, owner=trainer)
        self._undo = contextlib.ExitStack()
        self._steps_batches: Iterator[Any] | None = None  # the Trainer's own iterator, which is new in each epoch
        self._epoch = self._skipped = self._counted = 0
        self._goes_on_in_mid_epoch = self._has_begun = False
        self._loss: Any = None

    def __enter__(self) -> Self:
        trainer, undo = self._trainer, self._undo
        undo.callback(self._attachment.close)
        output_dir.keep_apart(trainer.args, self._attachment.spec)
        for owner, name, wrapper in (
            (trainer, "_init_training_state", self._init_training_state),
            (trainer, "create_scheduler", self._create_scheduler),
            (trainer, "_prepare_for_training", self._prepare_for_training),
            (trainer, "get_batch_samples", self._get_batch_samples),
            (trainer, "training_step", self._training_step),
            (trainer, "_maybe_log_save_evaluate", self._maybe_log_save_evaluate),
            (trainer, "_evaluate", self._evaluate),
            (trainer, "_finalize_training", self._finalize_training),
            (trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin),
        ):
            undo.enter_context(wrapped(owner, name, wrapper))
        if self._attachment.resumption is not None:
            # We restore both. The library would replace the script's callbacks, and set the generators after a fetch.
            for name in ("_load_callback_state", "_load_rng_state"):
                undo.enter_context(replaced(trainer, name, lambda *_: None))
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        self._undo.close()

    def resume_path(self, scripts_own: str | os.PathLike[str] | bool | None) -> str | None:
        """Return what the Trainer is to resume from. The trial's own checkpoint comes before the script's choice."""
        if (resumption := self._attachment.resumption) is not None:
            return str(resumption.folder)
        if scripts_own is True:  # In a new working folder there is nothing to resume from yet, which is no error.
            output = self._trainer.args.output_dir
            scripts_own = get_last_checkpoint(output) if Path(output).is_dir() else None
        return path_to_resume_from(self._attachment, os.fspath(scripts_own) if scripts_own else None)

    def _init_training_state(
        self, init: _Method, max_steps: int, steps_per_epoch: int, epochs: int, *others: Any
    ) -> tuple[int, int]:
        """Return the first epoch and its batches to skip. The Trainer infers them wrongly if there is no length."""
        attachment, resumption = self._attachment, self._attachment.resumption
        self._epoch, self._skipped = init(max_steps, steps_per_epoch, epochs, *others)
        self._steps_per_epoch, self._counted = steps_per_epoch, self._trainer.state.global_step
        self._has_nothing_left = attachment.has_nothing_left(max_steps) or self._counted >= max_steps
        if resumption is not None and not resumption.progress["is_finished"]:
            saved = resumption.progress
            has_a_length = saved["loader_length"] is not None
            if saved["steps_per_epoch"] == steps_per_epoch or not has_a_length:
                self._epoch, self._skipped, self._goes_on_in_mid_epoch = saved["epoch"], saved["position"], True
        return (epochs, 0) if self._has_nothing_left else (self._epoch, self._skipped)

    def _create_scheduler(self, create: _Method, *arguments: Any, **options: Any) -> Any:
        scheduler = create(*arguments, **options)
        if not self._has_begun:  # A second try at a smaller batch size keeps the optimizer, as the first has left it.
            trainer = self._trainer
            shared = trainer, trainer.model
            self._settings = OptimizerSettings(self._attachment, [trainer.optimizer], [trainer.lr_scheduler], shared)
        return scheduler

    def _prepare_for_training(self, prepare: _Method, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        trainer, attachment = self._trainer, self._attachment
        if (start := attachment.spec.start) and attachment.starts_from_elsewhere and not start.keeps_position:
            parts = {"models/0": ModelWeights(trainer.model)}
            start_from_elsewhere(attachment.spec, attachment.backend, parts, {}, weights_only=True)
        model, source = prepare(*arguments, **options)
        if self._has_begun:  # With `auto_find_batch_size`, the Trainer starts over after running out of memory.
            self._has_begun = False
            self._loader.close()
            attachment.history.steps, attachment.history.reports = attachment.stage.steps, attachment.stage.reports
        else:
            self._objects = self._track_objects()
        self._loader = self._objects.open_loader(source)
        self._undo.callback(self._loader.close)
        self._weights_left_out = saving.WeightsLeftOut(trainer)
        if attachment.resumption is not None:
            self._undo.enter_context(replaced(trainer.args, "eval_on_start", False))
        return model, source

    def _track_objects(self) -> ScriptObjects:
        trainer = self._trainer
        machinery = ("args", "state", "control", "callback_handler", "accelerator", "optimizer", "lr_scheduler")
        closed = {name: getattr(trainer, name) for name in (*machinery, "processing_class")}
        # The library's own callbacks only show and send metrics, unless they say that they have state.
        callbacks = [
            each
            for each in trainer.callback_handler.callbacks
            if isinstance(each, ExportableState) or not type(each).__module__.startswith("transformers.")
        ]
        self._undo.enter_context(replaced(trainer, EXCLUSIONS, excluded_by(trainer) | _attributes_of_the_base_class()))
        roots = {
            "models/0": trainer.model,
            "trainer": trainer,
            **{f"callbacks/{index}": each for index, each in enumerate(callbacks)},
            "functions": [trainer.compute_metrics, trainer.compute_loss_func, trainer.data_collator],
            VALIDATION: trainer.eval_dataset,
            "training_data": trainer.train_dataset,
            **closed,
        }
        return ScriptObjects(self._attachment, roots, [trainer.model], closed.values())

    def _parts(self) -> dict[str, Part]:
        trainer, attachment = self._trainer, self._attachment
        parts = attachment.parts() | {"model_modes/0": ModelModes(trainer.model), "settings": self._settings}
        if not saving.is_sharded(trainer):
            parts["weights_left_out"] = self._weights_left_out
            if attachment.ranks.size > 1:
                parts["buffers/0"] = RankBuffers(trainer.model)
        return (
            parts
            | {"counters": saving.LoopCounters(trainer), ATTRIBUTES: self._objects.part}
            | self._loader.parts("data")
        )

    def _begin(self) -> None:
        """Restore what the library has not, now that all which it runs at each start has run."""
        trainer, attachment, loader = self._trainer, self._attachment, self._loader
        state, departure, self._has_begun = StateMap(self._parts(), {}), None, True
        attachment.history.epochs = lambda: trainer.state.epoch or 0
        attachment.own_progress = self._progress
        if attachment.resumption is not None:
            attachment.restore(state.parts, state.references)
            with attachment.rng.preserved():
                departure = None if self._has_nothing_left else loader.catch_up()
        elif not attachment.stage.number:
            attachment.history.steps = trainer.state.global_step
        if not self._has_nothing_left and (loader.pass_index, loader.position) != (self._epoch, self._skipped):
            loader.seek(self._epoch, self._skipped)
        steps_left = 0 if self._has_nothing_left else trainer.state.max_steps - trainer.state.global_step
        epoch_length = self._steps_per_epoch if loader.length else None
        saver = LibrarySaver(attachment, self._write, lambda: state, trainer.model)
        attachment.begin(saver, self._objects, [trainer.model_wrapped], steps_left, epoch_length, departure)

    def _progress(self) -> dict[str, Any]:
        position = {"epoch": self._loader.pass_index, "position": self._loader.position}
        return position | {"loader_length": self._loader.length, "steps_per_epoch": self._steps_per_epoch}

    def _write(self, folder: Path) -> None:
        saving.write_checkpoint(self._trainer, folder)
        self._attachment.ranks.allgather(None)
        self._weights_left_out.note_files(folder)

    def _on_epoch_begin(self, call: _Method, args: Any, state: Any, control: Any, **options: Any) -> Any:
        if self._goes_on_in_mid_epoch:  # The callbacks were called for this epoch before the checkpoint.
            self._goes_on_in_mid_epoch = False
            return control
        return call(args, state, control, **options)

    def _get_batch_samples(self, fetch: _Method, own_batches: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        attachment, loader = self._attachment, self._loader
        if not self._has_begun:
            self._begin()
        elif own_batches is not self._steps_batches:
            loader.begin_pass()
        self._steps_batches = own_batches
        if not loader.is_drained:
            attachment.at_point()
        batches, items = fetch(loader, *arguments, **options)
        if batches:
            attachment.note_batch(batches[0])
        return batches, items

    def _training_step(self, step: _Method, *arguments: Any, **options: Any) -> Any:
        self._loss = step(*arguments, **options)
        return self._loss

    def _maybe_log_save_evaluate(self, call: _Method, *arguments: Any, **options: Any) -> Any:
        """The Trainer calls this after each step, and after each epoch."""
        trainer, attachment = self._trainer, self._attachment
        if trainer.state.global_step != self._counted:
            self._counted = trainer.state.global_step
            attachment.end_step(self._loss)
            if attachment.is_over and not trainer.control.should_training_stop:
                trainer.control.should_training_stop = True
                trainer.control.should_evaluate |= trainer.args.eval_strategy == "steps"
        return call(*arguments, **options)

    def _evaluate(self, evaluate: _Method, *arguments: Any, **options: Any) -> Any:
        with self._objects.part.validating():
            metrics = evaluate(*arguments, **options)
        self._trainer.control.should_training_stop |= self._attachment.has_plateaued()
        return metrics

    def _finalize_training(self, finalize: _Method, *arguments: Any, **options: Any) -> Any:
        if not self._has_begun:
            self._begin()
        if (split := self._attachment.spec.split_to_score) is not None:
            self._attachment.report_scores(without_times(self._trainer.evaluate(self._dataset_of(split))))
        self._attachment.finish()
        return finalize(*arguments, **options)

    def _dataset_of(self, split: str) -> Any:
        trainer = self._trainer
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        splits = {"training": trainer.train_dataset, "validation": trainer.eval_dataset, **named}
        if splits.get(split) is None:
            known = " and ".join(name for name in splits if splits[name] is not None)
            raise HarnessError(
                f"The script's Trainer has no split {split!r}, only {known}. Name it in a dict for eval_dataset."
            )
        return splits[split]


@functools.cache
def _attributes_of_the_base_class() -> set[str]:
    """Return the names that the library's Trainer uses on itself. All others are a subclass's, and may be state."""
    nodes = ast.walk(ast.parse(Path(str(sys.modules["transformers.trainer"].__file__)).read_bytes()))
    return {each.attr for each in nodes if isinstance(each, ast.Attribute) and getattr(each.value, "id", "") == "self"}
