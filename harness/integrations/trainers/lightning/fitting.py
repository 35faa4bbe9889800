"""One call of `Trainer.fit`, attached.

Lightning loads its own file and runs its own loops. Its training batches come from our loaders, and a checkpoint is
taken or restored just before one is fetched, where validation and the callbacks of the batch before are all done.
"""

import contextlib
import functools
import inspect
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Self

from harness.checkpoint.errors import UntrustedPickle
from harness.checkpoint.format import shards
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.state.models import Gradients, ModelModes, ModelWeights, RankBuffers
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import StateMap
from harness.errors import HarnessError
from harness.integrations.attachment.attachment import Attachment
from harness.integrations.attachment.optimizer_settings import OptimizerSettings
from harness.integrations.attachment.resuming import start_from_elsewhere
from harness.integrations.attachment.weight_sums import WeightSums
from harness.integrations.trainers.library_checkpoints import LibrarySaver, find_newest, path_to_resume_from
from harness.integrations.trainers.lightning import own_checkpoints
from harness.integrations.trainers.lightning.fetching import FetcherState, LoaderStandIn
from harness.integrations.trainers.lightning.logged_values import LoggedValues
from harness.integrations.trainers.lightning.objects import set_up_callbacks_for_the_epoch, track_objects
from harness.integrations.trainers.patching import replaced, wrapped
from harness.protocol.attempt_folder import AttemptFolder
from harness.seeds import derive_seed
from harness.training.attributes.part import ATTRIBUTES

CHECKPOINT_FILE = "last.ckpt"
_Method = Callable[..., Any]


class AttachedFit:
    def __init__(self, trainer: Any, folder: AttemptFolder, package: ModuleType) -> None:
        self._trainer = trainer
        self._folder = folder
        self._package = package
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._undo = contextlib.ExitStack()
        self._stand_ins: list[LoaderStandIn] = []
        self._fetcher = FetcherState(trainer.fit_loop)
        self._loss: Any = None
        self._is_mid_step = False
        self._validated: tuple[int, WeightSums] | None = None  # the last validation's step and sums of weights
        self._put_off: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        if hasattr(environment := trainer._accelerator_connector.cluster_environment, "auto_requeue"):
            environment.auto_requeue = False
        self._wrap(
            (connector, "_restore_modules_and_callbacks", self._restore_modules_now_or_later),
            (trainer, "_run_stage", self._run_stage),
        )
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        self._undo.close()

    def _wrap(self, *methods: tuple[object, str, _Method]) -> None:
        for method in methods:
            self._undo.enter_context(wrapped(*method))

    @property
    def _model_checkpoints(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, self._package.callbacks.ModelCheckpoint)]

    def _restore_modules_now_or_later(self, restore: _Method, *arguments: Any, **options: Any) -> None:
        """A callback that looks for a rate or a batch size trains, and then loads a checkpoint. Ours comes after it."""
        self._undo.enter_context(
            replaced(self._trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)
        )
        kinds = self._package.callbacks
        restore_modules = functools.partial(self._restore_modules, restore, *arguments, **options)
        if any(isinstance(each, kinds.LearningRateFinder | kinds.BatchSizeFinder) for each in self._trainer.callbacks):
            self._put_off = restore_modules
        else:
            restore_modules()

    def _restore_modules(self, restore: _Method, scripts_own: Any = None, *others: Any, **options: Any) -> None:
        """Choose the checkpoint. This is the first place at which the ranks have found each other."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        attachment = self._attachment = Attachment(self._folder, trainer.strategy.root_device, find_newest, trainer)
        self._undo.callback(attachment.close)
        self._wrap((connector, "restore_training_state", self._restore_training_state))
        start = attachment.spec.start if attachment.starts_from_elsewhere else None
        if attachment.spec.branch is not None:
            own_checkpoints.keep_apart(self._model_checkpoints, attachment.spec.code, attachment.spec.trial_id)
        if (resumption := attachment.resumption) is not None:
            saved = resumption.progress
            arguments = self._model_checkpoints, saved["folders"], saved["time"], attachment.spec.code
            self._undo.enter_context(own_checkpoints.go_on_as_saved(*arguments))
            self._load(restore, str(resumption.folder / CHECKPOINT_FILE), resumption.point.trusts_pickle)
        elif start is not None and start.keeps_position:
            self._load(restore, str(locate(Path(start.path))[0]), start.trust_pickle)
        else:
            restore(path_to_resume_from(attachment, scripts_own and os.fspath(scripts_own)), *others, **options)
            if start is not None:
                parts = {"models/0": ModelWeights(trainer.lightning_module)}
                start_from_elsewhere(attachment.spec, attachment.backend, parts, {}, weights_only=True)

    def _load(self, restore: _Method, path: str, trusts_pickle: bool) -> None:
        takes_the_choice = "weights_only" in inspect.signature(restore).parameters
        if not (takes_the_choice or trusts_pickle):
            raise UntrustedPickle(path, "Lightning checkpoint")
        restore(path, **({"weights_only": not trusts_pickle} if takes_the_choice else {}))

    def _restore_training_state(self, restore: _Method) -> None:
        trainer = self._trainer
        self._undo.enter_context(replaced(trainer._checkpoint_connector, "restore_training_state", restore))
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        shared = trainer, trainer.lightning_module
        self._settings = OptimizerSettings(self._attachment, trainer.optimizers, schedulers, shared)
        restore()

    def _run_stage(self, run: _Method) -> Any:
        if self._put_off is not None:
            self._put_off()
            self._trainer._checkpoint_connector.restore_training_state()
            self._trainer._checkpoint_connector.resume_end()
            self._fit_loop._combined_loader = None
        trainer, attachment, fit_loop, epoch_loop = self._trainer, self._attachment, self._fit_loop, self._epoch_loop
        self._objects = track_objects(trainer, attachment, self._package, self._undo)
        self._has_nothing_left = attachment.has_nothing_left([trainer.max_epochs, trainer.max_steps])
        attachment.history.epochs, attachment.own_progress = self._epochs, self._progress
        self._wrap(
            (fit_loop, "run", self._run),
            (fit_loop, "setup_data", self._set_up_training_data),
            (fit_loop, "_load_combined_loader_states", self._take_over_the_loaders),
            (epoch_loop, "advance", self._advance),
            (epoch_loop.val_loop, "setup_data", self._set_up_validation_data),
            (epoch_loop.val_loop, "run", self._validate),
            (trainer._logger_connector, "on_batch_start", self._on_batch_start),
            (trainer._logger_connector, "on_batch_end", self._on_batch_end),
            (trainer._logger_connector, "log_metrics", self._log_metrics),
            (epoch_loop.automatic_optimization, "run", self._optimize),
            (epoch_loop.manual_optimization, "run", self._optimize),
        )
        self._undo.callback(self._give_back_the_loaders)
        if attachment.resumption is not None:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            # The attributes come first, since the loaders may be built from them.
            attachment.restore({ATTRIBUTES: self._objects.part}, {}, is_last=False)
        with attachment.attempt.pausing_on_signals():  # Lightning has just set a handler that stops in mid-step.
            return run()

    def _run(self, run: _Method) -> None:
        resumption = self._attachment.resumption
        if resumption is not None and resumption.progress["is_finished"]:
            self._leave_the_restart()
            self._fit_loop.on_iteration_done()
            self._begin()
        if not self._has_nothing_left:
            run()
        if not self._attachment.has_begun:
            self._begin()
        if self._attachment.spec.split_to_score is None:
            self._check_ends_as_validated()
            self._attachment.finish()

    def _check_ends_as_validated(self) -> None:
        """Keep the last validation from the last checkpoint if that has other weights, as after weight averaging."""
        if self._validated is None:
            return
        step, sums = self._validated
        if step == self._attachment.history.steps and sums.have_changed():
            self._attachment.disown_validation()

    def score_if_asked(self, model: Any, validation: Any, datamodule: Any) -> None:
        """Call this after `fit`, which has only restored the checkpoint if it is to be scored."""
        trainer, attachment = self._trainer, self._attachment
        if (split := attachment.spec.split_to_score) is None:
            return
        if split not in ("validation", "test"):
            raise HarnessError(f"Lightning has no split {split!r}. Choose validation or test.")
        self._undo.close()
        # The public methods would launch the ranks again, from within one of them.
        states = self._package.trainer.states
        trainer.state.fn = states.TrainerFn.TESTING if split == "test" else states.TrainerFn.VALIDATING
        trainer.state.status = states.TrainerStatus.RUNNING
        setattr(trainer, "testing" if split == "test" else "validating", True)
        run, loaders = (trainer._test_impl, None) if split == "test" else (trainer._validate_impl, validation)
        results = run(model, loaders, verbose=False, datamodule=datamodule)
        attachment.report_scores({name: value for each in results for name, value in each.items()})

    def _set_up_training_data(self, set_up: _Method) -> None:
        """Build the loader as before the checkpoint: in the same epoch, and from the same random numbers."""
        attachment, fit_loop, progress = self._attachment, self._fit_loop, self._fit_loop.epoch_progress.current
        if fit_loop._combined_loader is not None and not fit_loop._should_reload_train_dl:
            return
        is_rebuilt = attachment.resumption is not None and not attachment.has_begun
        epoch = (
            attachment.resumption.progress["loaded_in_epoch"]
            if attachment.resumption and is_rebuilt
            else progress.processed
        )
        with attachment.rng.preserved(self._seed_for("training", epoch)), replaced(progress, "completed", epoch):
            set_up()

    def _set_up_validation_data(self, set_up: _Method) -> None:
        """Keep its draws from training's, since a resume skips the sanity check and so builds the loader later."""
        with self._attachment.rng.preserved(self._seed_for("validation", 0)):
            set_up()

    def _seed_for(self, purpose: str, epoch: int) -> int:
        return derive_seed(self._attachment.data_seed, purpose, epoch)

    def _take_over_the_loaders(self, load_their_states: _Method) -> None:
        attachment, combined = self._attachment, self._fit_loop._combined_loader
        if attachment.resumption is None:
            load_their_states()
        for stand_in in self._stand_ins:
            stand_in.resumable.close()
        is_waiting, epoch = attachment.resumption is not None and not attachment.has_begun, self._trainer.current_epoch
        sources = (each.resumable.source if isinstance(each, LoaderStandIn) else each for each in combined.flattened)
        loaders = [self._objects.open_loader(source, epoch, index) for index, source in enumerate(sources)]
        # `trainer.train_dataloader` still gives the script its own.
        combined._flattened = self._stand_ins = [LoaderStandIn(loader, is_waiting) for loader in loaders]

    def _give_back_the_loaders(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.resumable.close()
        if self._stand_ins and (combined := self._fit_loop._combined_loader) is not None:
            combined._flattened = [each.resumable.source for each in self._stand_ins]

    def _state(self, with_data: bool) -> StateMap:
        trainer, attachment, module = self._trainer, self._attachment, self._trainer.lightning_module
        parts = attachment.parts() | {"model_modes/0": ModelModes(module), "settings": self._settings}
        if not self._is_sharded():
            parts["gradients"] = Gradients(self._parameters_with_pending_gradients)
            if attachment.ranks.size > 1:
                parts["buffers/0"] = RankBuffers(module)
        parts |= {"logged": LoggedValues(trainer), ATTRIBUTES: self._objects.part}
        data: dict[str, Part] = {"data/fetcher": self._fetcher}
        for index, stand_in in enumerate(self._stand_ins):
            data |= stand_in.resumable.parts(f"data/{index}")
        return StateMap(parts | data if with_data and self._stand_ins else parts, {})

    def _is_sharded(self) -> bool:
        has_shards = any(map(shards.is_sharded, self._trainer.lightning_module.parameters()))
        return has_shards or any(name in type(self._trainer.strategy).__name__ for name in ("FSDP", "DeepSpeed"))

    def _parameters_with_pending_gradients(self) -> dict[str, Any]:
        """Between two steps, automatic optimization has only gradients that it will discard."""
        module = self._trainer.lightning_module
        matter = self._is_mid_step or not module.automatic_optimization or not self._attachment.has_begun
        return dict(module.named_parameters()) if matter else {}

    def _begin(self) -> None:
        """Restore what the library has not, now that all which it runs at each start has run."""
        trainer, attachment, departure = self._trainer, self._attachment, None
        if (resumption := attachment.resumption) is not None:
            is_finished = resumption.progress["is_finished"] or self._has_nothing_left
            attachment.restore(self._state(with_data=not is_finished).parts, {})
            departure = None if is_finished else self._go_on_in_mid_epoch()
        elif not attachment.stage.number:
            attachment.history.steps = self._epoch_loop._batches_that_stepped
        state = functools.partial(self._state, with_data=True)
        saver = LibrarySaver(attachment, self._write, state, trainer.model, self._has_save_hooks())
        attachment.begin(saver, self._objects, [trainer.model], *self._steps_left_and_per_epoch(), departure)

    def _go_on_in_mid_epoch(self) -> str | None:
        trainer, attachment, progress = self._trainer, self._attachment, self._epoch_loop.batch_progress
        assert attachment.resumption is not None
        saved = attachment.resumption.progress
        with attachment.rng.preserved():
            departures = [each.resumable.catch_up() for each in self._stand_ins]
        position = None
        if saved["batches_per_epoch"] != str(trainer.num_training_batches):
            position = min(each.resumable.position for each in self._stand_ins)
            progress.current.reset()
            progress.current.increment_by(position)
        self._fetcher.go_on(self._stand_ins, position)
        self._leave_the_restart()
        trainer.accumulate_grad_batches, self._is_mid_step = saved["accumulation"], saved["is_mid_step"]
        trainer.should_stop = saved["should_stop"]
        with attachment.rng.preserved():
            set_up_callbacks_for_the_epoch(trainer, self._package)
        return next(filter(None, departures), None)

    def _leave_the_restart(self) -> None:
        """Turn off Lightning's guesses at where its checkpoint was taken, which skip or repeat a part of the loop."""
        self._fit_loop._restarting = self._epoch_loop.restarting = False

    def _steps_left_and_per_epoch(self) -> tuple[int | None, int | None]:
        trainer, batches = self._trainer, self._fit_loop.max_batches
        if self._has_nothing_left:
            return 0, None
        accumulation, left = trainer.accumulate_grad_batches, []
        per_epoch = None if batches == math.inf else math.ceil(batches / accumulation)
        if per_epoch is not None and trainer.max_epochs not in (None, -1):
            done = self._epoch_loop.batch_progress.current.completed // accumulation
            left.append((trainer.max_epochs - trainer.current_epoch) * per_epoch - done)
        if trainer.max_steps != -1 and trainer.lightning_module.automatic_optimization:
            left.append(trainer.max_steps - trainer.global_step)
        return min(left, default=None), per_epoch

    def _epochs(self) -> float:
        epochs, batches = self._fit_loop.epoch_progress.total, self._epoch_loop.batch_progress
        if epochs.started <= epochs.processed:  # It is between two epochs.
            return float(epochs.processed)
        share = 1 if batches.is_last_batch else batches.current.processed / (self._fit_loop.max_batches or 1)
        return float(epochs.processed + share)

    def _progress(self) -> dict[str, Any]:
        trainer, loaded_in = self._trainer, self._fit_loop._last_train_dl_reload_epoch
        return {
            "batches_per_epoch": str(trainer.num_training_batches),
            "loaded_in_epoch": max(loaded_in, 0),
            "accumulation": trainer.accumulate_grad_batches,
            "is_mid_step": self._is_mid_step,
            "should_stop": trainer.should_stop,
            "folders": own_checkpoints.folders_of(self._model_checkpoints),
            "time": time.time(),
        }

    def _has_save_hooks(self) -> bool:
        """Return whether the script has an `on_save_checkpoint` of its own, which Lightning calls in every save."""
        trainer = self._trainer
        owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]
        modules = {owner.on_save_checkpoint.__module__ for owner in owners if owner is not None}
        return not all(module.startswith(("lightning.", "pytorch_lightning.")) for module in modules)

    def _write(self, folder: Path) -> None:
        strategy = self._trainer.strategy
        plugin = strategy.checkpoint_io
        # A plugin that wraps another, as the asynchronous one does, may return before the file is written.
        with replaced(strategy, "_checkpoint_io", getattr(plugin, "checkpoint_io", None) or plugin):
            self._trainer.save_checkpoint(folder / CHECKPOINT_FILE, weights_only=False)

    def _advance(self, advance: _Method, fetcher: Any) -> None:
        if not self._attachment.has_begun:
            self._begin()
        # In the last epoch of weight averaging, Lightning only gathers statistics, and cannot resume that.
        if not (self._fit_loop._skip_backward or (self._is_mid_step and self._is_sharded())):
            self._attachment.at_point(self._is_mid_step)
        advance(fetcher)

    def _on_batch_start(self, call: _Method, batch: Any, *arguments: Any, **options: Any) -> None:
        if self._trainer.training:
            self._attachment.note_batch(batch)
        elif self._trainer.validating and self._validated is None and not self._is_sharded():
            trained = (each for each in self._trainer.lightning_module.parameters() if each.requires_grad)
            self._validated = self._attachment.history.steps, WeightSums(trained)
        call(batch, *arguments, **options)

    def _optimize(self, run: _Method, *arguments: Any, **options: Any) -> Any:
        outputs = run(*arguments, **options)
        self._loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        return outputs

    def _on_batch_end(self, call: _Method) -> None:
        call()
        trainer, attachment = self._trainer, self._attachment
        if not trainer.training:
            return
        self._is_mid_step = self._epoch_loop._should_accumulate()
        if not self._is_mid_step:
            attachment.end_step(self._loss)
            if attachment.is_over:
                self._stop()

    def _stop(self) -> None:
        self._trainer.should_stop, self._fit_loop.min_epochs, self._epoch_loop.min_steps = True, 0, None

    def _log_metrics(self, log: _Method, metrics: Mapping[str, Any], *arguments: Any, **options: Any) -> None:
        if self._trainer.training:
            self._attachment.history.add("training", metrics)
        log(metrics, *arguments, **options)

    def _validate(self, run: _Method) -> Any:
        self._validated = None
        with self._objects.part.validating():
            results = run()
        if self._attachment.has_plateaued():
            self._stop()
        return results
