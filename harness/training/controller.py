"""Runs one trial: restores it, and then does what the sequencer says."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.manifest import Progress
from harness.checkpoint.restore.normalize import upgrade
from harness.checkpoint.restore.opening import detect
from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.part import Part
from harness.checkpoint.stores.file_access import DIRECT
from harness.protocol.events import Replanned, Started
from harness.protocol.supervision.heartbeat import GRACE_SECONDS
from harness.seeds import derive_seed
from harness.training.attributes.inventory import TRAINING_DATA
from harness.training.attributes.part import ATTRIBUTES, AttributesPart, track
from harness.training.attributes.tracker import AttributeTracker
from harness.training.data.loaders import Loaders
from harness.training.data.next_data import NextData
from harness.training.device.determinism import Determinism
from harness.training.distributed.pause_vote import PauseVote
from harness.training.divergence import DivergenceWatch
from harness.training.evaluation import from_rank_0, score, searcher_metric, validate
from harness.training.live_trial import LiveTrial, name_of_class
from harness.training.metrics import TrainingMetrics, on_host
from harness.training.reporting.attempt import Attempt
from harness.training.reporting.failures import NotFinite
from harness.training.reporting.reporter import Reporter
from harness.training.reporting.rung_gate import RungGate
from harness.training.reporting.tracing import Tracer
from harness.training.resume_check import Expectations, ResumeCheck
from harness.training.schedule import Schedule
from harness.training.sequencer import Report, Save, SnapshotBeforeEnd, Train, Validate, WorkloadSequencer
from harness.training.settings.trial_settings import SETTINGS, TrialSettings
from harness.training.state.restoring.new_inputs import NewInputs
from harness.training.state.restoring.resume_point import ResumePoint
from harness.training.state.restoring.trial_restorer import TrialRestorer, starting_position
from harness.training.state.saving.saver import Saver
from harness.training.state.trial_state import save_hooks, training_state
from trial_api import InvalidHP, LRScheduler
from trial_api._runtime import Epochs, merge_metrics

_log = logging.getLogger("harness")


class PyTorchTrialController:
    def __init__(self, live: LiveTrial, attempt: Attempt, schedule: Schedule, determinism: Determinism) -> None:
        self._live = live
        self._determinism = determinism
        self._schedule = schedule
        self._run = live.run
        self._attempt = attempt
        self._loaders = Loaders(live.trial, live.run, live.ranks, self._finish_building)
        self._run.epochs = Epochs(self._loaders.epoch_length())
        self._pause_vote = PauseVote(live.ranks, attempt.requests, live.run)
        spec = attempt.spec
        self._sequencer = WorkloadSequencer(spec, schedule, live.run, self._pause_vote.requests)
        self._gate = RungGate(attempt, self._sequencer.rung_batches)
        self._metrics = TrainingMetrics()
        self._reporter = Reporter(live.run, attempt, lambda: self._sequencer.total_batches)
        self._attributes = AttributesPart(self._loaders.attributes, live.run.models)
        runtime_parts: dict[str, Part] = {
            "sequencer": ObjectState(self._sequencer, is_bookkeeping=True),
            SETTINGS: ObjectState(self._run.built_settings, is_bookkeeping=True),
            "reporter": ObjectState(self._reporter, is_bookkeeping=True),
            "metrics": ObjectState(self._metrics, per_rank=True, is_bookkeeping=True),
            "data": ObjectState(self._loaders.stream, per_rank=True, is_bookkeeping=True),
        }
        if self._loaders.stateful_dataset is not None:
            runtime_parts["dataset"] = ObjectState(self._loaders.stateful_dataset, per_rank=True)
        runtime_parts[ATTRIBUTES] = self._attributes  # It comes last, since a `load_state_dict` may reset attributes.
        self._state = training_state(live, runtime_parts)
        trial_class = spec.config.entry.trial_class or name_of_class(type(live.trial), spec.code)
        self._saver = Saver(self._state, attempt, live.backend, save_hooks(live), trial_class)
        self._divergence = DivergenceWatch(live, spec)
        self._tracer = Tracer(attempt.folder.trace) if spec.dry_run and attempt.rank == 0 else None
        # `harness check` has one run in which nothing reads the state before the end.
        self._may_save = spec.dry_run is None or spec.dry_run.saves
        self._next_poll = 0.0
        self._saves_on_the_way = False
        self._expected = Expectations()
        self._epoch_idx = 0
        self._next_epoch_at: int | None = None
        self._next_look = 0  # the batch after which the attributes are next looked at

    def _finish_building(self, data_roots: dict[str, object]) -> AttributeTracker:
        """Note how the trial has built everything, now that it has built its loaders too."""
        live, run = self._live, self._run
        if not run.wrapping_is_over:  # as it is when a script fits a trial again
            run.wrapping_is_over = True
            live.backend.adopt(run)
            run.built_settings = TrialSettings(live)
        return track(live.trial, run, live.callbacks.by_name, data_roots, self._attempt.spec.config.secrets)

    def run(self, point: ResumePoint | None) -> bool:
        """Train until the end or a pause, and return whether it was the end. Every save is committed by then."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._saver.finish)
            stack.callback(self._loaders.stream.close)
            stack.push(self._attempt.announce_failure)
            self._start(point)
            if (split := self._attempt.spec.split_to_score) is not None:
                score(self._live, self._loaders, self._attempt, self._sequencer.batches, split)
                return True
            self._get_ready_to_train(point)
            stack.callback(self._check.close)
            if self._run.profiler is not None:
                stack.enter_context(self._run.profiler)
            try:
                self._run_workloads()
            except InvalidHP:
                if self._sequencer.has_unsaved_work and self._all_arrive("invalid"):
                    self._live.backend.end_batch()
                    with contextlib.suppress(NotFinite):  # as may be why the trial has given up
                        self._save(Save("end", is_last=True))
                raise
        self._attempt.poll(self._sequencer.batches, is_last=True)  # This notes the position at which it has stopped.
        return self._sequencer.is_finished

    def _all_arrive(self, place: str) -> bool:
        """Return whether every rank is here, as a save needs. The others may be waiting for it in a collective."""
        return self._live.backend.process_groups.all_arrive(f"{place}/{self._sequencer.batches}", GRACE_SECONDS)

    def _run_workloads(self) -> None:
        self._pause_vote.settle()
        # A save that follows a report needs no second check of the weights, unless a hook has come between.
        report_checks = not self._live.backend.is_lazy  # There the weights would have to be fetched, as for a save.
        is_enough = report_checks and not self._live.callbacks.any_overrides("on_training_workload_end")
        previous = None
        for workload in self._sequencer:
            match workload:
                case Train(until):
                    self._train(until)
                case Report():
                    if report_checks:
                        self._divergence.check(self._sequencer.batches)
                    self._report_training()
                case Validate():
                    with self._saving_the_training_on_failure():
                        self._validate()
                case SnapshotBeforeEnd():
                    if self._may_save:
                        self._saver.remember_before_closing()
                case Save():
                    self._save(workload, is_checked=is_enough and isinstance(previous, Report))
            previous = workload
            self._poll()
            self._pause_vote.settle()
        if self._saver.lost_the_last_save():  # the sequencer took it for the one to pause on
            self._save(self._sequencer.final_save())

    def _start(self, point: ResumePoint | None) -> None:
        """Bring the trial to its first batch."""
        run, sequencer = self._run, self._sequencer
        for model in run.models:
            model.train()
        self._live.context.reset_reducers()
        if self._attempt.rank:  # all have built the same trial and loaders. From here on each draws its own numbers
            self._live.rng.seed(derive_seed(run.seed, "rank", self._attempt.rank, run.initial_batch))
        if point is None:
            self._call_on_training_start()
            self._live.backend.mark_step()
        else:
            with point.verifying(), self._live.backend.process_groups.files.reading():
                self._load(point.path, point)
            self._live.ranks.allgather(None)  # No rank goes on before all have found their shares intact.
            run.batch_idx = sequencer.batches - 1 if sequencer.batches else None
            # An uninterrupted run would not have drawn here. What the hook resets is read again.
            with self._live.rng.preserved(), self._live.backend.process_groups.files.reading():
                self._call_on_training_start()

    def _get_ready_to_train(self, point: ResumePoint | None) -> None:
        run, sequencer = self._run, self._sequencer
        self._divergence.note_started()
        uuid = point.name if point and point.start is None else None
        started = Started(uuid, sequencer.batches, self._reporter.reports, sequencer.total_batches, run.epochs.length)
        self._attempt.started(started, position=lambda: sequencer.batches)
        self._saver.begin(point)
        self._saves_on_the_way = sequencer.will_save_before_end
        self._saver.prepare(has_stepped=False, will_save_before_end=self._saves_on_the_way)
        by_epoch = LRScheduler.StepMode.STEP_EVERY_EPOCH
        if run.epochs.length is None and any(wrapper._step_mode is by_epoch for wrapper in run.lr_schedulers):
            _log.warning("The training loader has no length, so STEP_EVERY_EPOCH never steps. Step by batches.")
        asked, ranks = run.hparams.get("global_batch_size"), self._live.ranks.size
        if isinstance(asked, int) and asked % ranks:
            _log.warning(
                "%d ranks do not divide global_batch_size %d, so it is %d.", ranks, asked, asked // ranks * ranks
            )
        # Another tool's position is only a count, which has to become the stream's before a checkpoint can keep it.
        if not sequencer.is_finished or (point is not None and not point.is_exact):
            self._catch_up_with_data()
        self._enter_epoch(sequencer.batches)
        if run.epochs.starts_at(sequencer.batches):
            self._next_epoch_at = sequencer.batches
        self._begin_check(point)

    def _call_on_training_start(self) -> None:
        if self._live.callbacks.any_overrides("on_training_start"):
            with self._attributes.setting_up():
                self._live.callbacks.call("on_training_start")

    def _begin_check(self, point: ResumePoint | None) -> None:
        self._next_look = self._sequencer.batches
        self._check = ResumeCheck(self._attempt, self._live.ranks, self._sequencer.batches)
        self._next_data = NextData(self._live, self._loaders.stream, self._check)
        stream = self._loaders.stream
        doubt = None if self._expected.next_data else stream.doubt  # The next batch will tell.
        if cause := self._attributes.departure or stream.departure or doubt:
            _log.warning("This resume is not exact: %s.", cause)
        self._check.begin(point is not None and point.is_exact, self._expected.next_data, cause or self._expected.cause)

    def _load(self, path: Path, point: ResumePoint) -> None:
        """Restore a checkpoint of any layout. Nothing changes unless all of it fits."""
        live, sequencer = self._live, self._sequencer
        restorer = TrialRestorer(self._state, self._attempt.spec, point, live, sequencer, self._loaders.stream)
        files = live.backend.process_groups.files if point.start is None else DIRECT
        source = Source(path, point.trusts_pickle, files, live.ranks)
        self._attributes.prepare_for(point, self._attempt.rank, self._loaders.stream.restores)
        self._attributes.new_inputs = NewInputs.since(point.saved.manifest, self._attempt.spec)

        layout = detect(source)
        saved = layout.read(source)
        upgrade(saved)
        sequencer.follow_saved_epochs(saved.parts.get("sequencer", {}) if point.is_exact else {})
        # Going on past an old end undoes what only that end called for.
        undoes_closing = point.is_exact and sequencer.total_batches > self._run.initial_batch
        self._expected = restorer.expectations(saved, undoes_closing)
        plan = restorer.match(saved, undoes_closing)
        restorer.apply(plan)
        point.verify(saved, self._attempt.heartbeat.beat)
        if self._expected.is_built_alike:
            self._attributes.tracker.accept_restored()
        restorer.report(saved, plan.report, starting_position(point, self._run))

    def _catch_up_with_data(self) -> None:
        restored = self._attributes.tracker.capture(TRAINING_DATA)
        for _ in self._loaders.stream.catch_up_aloud():
            self._poll()
            if self._attempt.requests.pause and not self._sequencer.is_finished:
                # A save may follow, and the replay is not done.
                self._attributes.tracker.restore(restored, TRAINING_DATA)
                return

    def _train(self, until: int) -> None:
        while True:
            has_replanned = self._train_batch(batch_idx := self._sequencer.batches)
            if batch_idx == self._next_look:
                self._look_at_attributes(batch_idx)
            if batch_idx + 1 == self._check.open_until:
                self._check.settle()
            if self._divergence.is_suspect(batch_idx):
                self._check_suspect(batch_idx)
            if self._poll():
                self._check.write()
            if self._run.ends_accumulation(batch_idx):
                self._pause_vote.after_step()
            if self._sequencer.batches >= until or has_replanned or self._sequencer.is_interrupted():
                return

    def _look_at_attributes(self, batch_idx: int) -> None:
        """Look after this process's 1st, 2nd, 4th... batch. Most of what it sets up, it sets up in the first."""
        self._attributes.tracker.look()
        self._attributes.tracker.release_dropped()
        self._next_look += batch_idx + 1 - self._run.initial_batch

    def _check_suspect(self, batch_idx: int) -> None:
        has_passed_them_all = self._divergence.check_suspect(batch_idx, self._sequencer.checkpointed_at)
        if has_passed_them_all:
            self._saver.hasten()  # so that a machine which goes wrong again costs no second replay of these

    def _train_batch(self, batch_idx: int) -> bool:
        """Train one batch, and return whether it has begun an epoch of a new length."""
        live, run = self._live, self._run
        run.batch_idx = batch_idx
        has_replanned = False
        self._determinism.before_batch(live.rng)
        if batch_idx == self._next_epoch_at:
            live.callbacks.epoch_start(run.epochs.epoch_of(batch_idx))
            batch = self._next_batch()
            has_replanned = self._follow_epoch_length(batch_idx)
            self._enter_epoch(batch_idx)
        else:
            batch = self._next_batch()
        if batch_idx == self._check.next_fingerprint:
            self._check.note_data(batch)
        if self._tracer is not None:
            self._tracer.note_data(batch_idx, batch)
        if batch_idx in self._divergence.skipped_batches:
            self._skip(batch_idx)
        else:
            self._call_train_batch(live.place_batch(batch), self._epoch_idx, batch_idx)
        if run.ends_accumulation(batch_idx):
            self._step_schedulers(batch_idx)
        live.backend.mark_step()
        if run.profiler is not None:
            run.profiler.step()
        self._sequencer.record_batch()
        if batch_idx + 1 == self._next_epoch_at:
            live.callbacks.call("on_training_epoch_end", self._epoch_idx)
            live.backend.mark_step()
        return has_replanned

    def _next_batch(self) -> Any:
        asked_at = time.perf_counter()
        batch = self._loaders.stream.next_batch()
        self._attempt.pace.data_seconds += time.perf_counter() - asked_at
        return batch

    def _step_schedulers(self, batch_idx: int) -> None:
        run = self._run
        for scheduler in run.lr_schedulers:
            for _ in range(scheduler._steps_due(batch_idx, run.aggregation_frequency, run.epochs)):
                scheduler.step()

    def _enter_epoch(self, batch_idx: int) -> None:
        epochs = self._run.epochs
        self._epoch_idx = epochs.epoch_of(batch_idx)
        self._next_epoch_at = epochs.first_batch_of(self._epoch_idx + 1) if epochs.length else None

    def _follow_epoch_length(self, batch_idx: int) -> bool:
        """Measure the loader once the pass has begun, since a hook or the sampler itself may decide its length."""
        if has_changed := self._run.epochs.follow(batch_idx, self._loaders.epoch_length()):
            self._sequencer.plan()
            self._attempt.emit(Replanned(self._sequencer.total_batches, self._run.epochs.length))
        return has_changed

    def _call_train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> None:
        live, debugger = self._live, self._attempt.debugger
        train_batch = live.trial.train_batch
        if batch_idx == debugger.batch_idx:
            train_batch = functools.partial(debugger.step_into, train_batch)
        live.backend.begin_batch(batch_idx)
        with self._run.precision.autocast():
            result = train_batch(batch=batch, epoch_idx=epoch_idx, batch_idx=batch_idx)
        live.backend.end_batch()
        self._check.note_metrics(batch_idx, metrics := self._metrics.add(result))
        if self._tracer is not None:
            self._tracer.note_metrics(metrics)
        self._run.precision.finish_batch()

    def _skip(self, batch_idx: int) -> None:
        _log.warning("Skipping batch %d, whose optimizer step made the weights diverge.", batch_idx)
        self._check.note_metrics(batch_idx, self._metrics.add({}))
        for optimizer in self._run.optimizers:
            optimizer.zero_grad()  # A checkpoint in mid-step may have brought some.

    def _poll(self) -> bool:
        """Look for requests if it is time to, and return whether it was."""
        now = time.monotonic()
        if is_due := now >= self._next_poll:
            self._next_poll = now + self._attempt.poll_seconds
            self._attempt.poll(self._sequencer.batches)
            has_stepped = self._sequencer.batches >= self._run.initial_batch + self._run.aggregation_frequency
            if self._attempt.spec.replay is None:
                self._saver.prepare(has_stepped, self._saves_on_the_way)
                self._attempt.requests.safety_checkpoint = self._saver.safety_checkpoint_is_due()
        return is_due

    def _report_training(self) -> None:
        live = self._live
        self._check.settle()
        self._determinism.announce()
        averages, batches = self._metrics.take(live.ranks, self._run.average_training_metrics)
        may_draw = self._run.reducers or live.callbacks.any_overrides("on_training_workload_end")
        with live.rng.preserved() if may_draw else contextlib.nullcontext():  # reporting must not affect training
            metrics = merge_metrics([averages, on_host(live.context.reduce_metrics(for_training=True))])
            self._reporter.report("training", self._sequencer.batches, metrics)
            self._reporter.record_batch_metrics(self._sequencer.batches, batches)
            self._sequencer.record_report()
            live.callbacks.call("on_training_workload_end", avg_metrics=metrics, batch_metrics=batches)
            live.context.reset_reducers()

    @contextlib.contextmanager
    def _saving_the_training_on_failure(self) -> Iterator[None]:
        """If the block raises, save the trial as it was before, so that a resume does the same validation again."""
        sequencer, replay = self._sequencer, self._attempt.spec.replay
        has_much_to_lose = sequencer.batches > sequencer.checkpointed_at and (replay is None or replay.saves)
        before = self._saver.snapshot_before_validation() if has_much_to_lose and self._may_save else None
        try:
            yield
        except Exception as error:
            if before is not None and not isinstance(error, InvalidHP) and self._all_arrive("validation"):
                try:
                    self._saver.save_as_it_was(before, self._progress())
                except Exception as other:  # The user needs the first error more.
                    _log.warning("The training before the failed validation could not be saved: %s", other)
            raise

    def _validate(self) -> None:
        most = 1 if self._schedule.is_a_test else None
        with self._attributes.validating():
            metrics = validate(self._live, self._loaders, self._sequencer.batches, self._attempt.heartbeat.beat, most)
        self._reporter.report("validation", self._sequencer.batches, metrics)
        # Rank 0's value counts: a hook may have changed it, and all must agree on whether it calls for a checkpoint.
        value, passes = from_rank_0(self._live.ranks, lambda: self._judge(metrics))
        self._sequencer.record_validation(value)
        self._sequencer.is_held = not passes
        if self._sequencer.has_plateaued:
            _log.info("Stopping early, since %s.", self._attempt.spec.config.searcher.plateau_message)

    def _judge(self, metrics: dict[str, Any]) -> tuple[float, bool]:
        """Return the searcher's metric, and whether the trial may go on."""
        searcher, sequencer, value = self._attempt.spec.config.searcher, self._sequencer, math.nan
        if self._schedule.needs_its_metric:
            value = searcher_metric(metrics, searcher, self._run.experiment_id)
        return value, self._gate.lets_pass(sequencer.batches, metrics, value, sequencer.is_finished)

    def _save(self, workload: Save, is_checked: bool = False) -> None:
        self._divergence.check(self._sequencer.batches, may_have_changed=not is_checked)
        self._check.settle()
        self._determinism.announce()
        if (replay := self._attempt.spec.replay) is None or (replay.saves and workload.is_last):
            next_data = self._next_data.after(workload, self._sequencer)
            self._attributes.is_thorough |= workload.is_last
            self._saver.save(self._progress(), workload.reason, workload.is_last, next_data=next_data)
            self._attributes.announce()
        self._sequencer.record_checkpoint()
        self._attempt.requests.safety_checkpoint = False

    def _progress(self) -> Progress:
        return Progress(batches=self._sequencer.batches, epochs=self._run.epochs.epoch_of(self._sequencer.batches))
