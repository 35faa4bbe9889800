"""`harness.report`: metrics from any script. It needs no torch."""

import atexit
import collections
import functools
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from harness.integrations.attachment.pause_exit import exit_for_a_pause
from harness.integrations.attachment.reporting.repeated_reports import is_a_repeat
from harness.integrations.attachment.reporting.report_log import ReportLog, rung_position, with_a_loss
from harness.integrations.attachment.stages import Stage
from harness.integrations.core.attempt_client import AttemptClient
from harness.integrations.core.train import as_steps, in_jsons_types
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.log_lines import metrics_line, print_line
from harness.training.distributed.network import own_node
from harness.training.reporting.plots import Plots

_reports_made: collections.Counter[str] = collections.Counter()


def report(
    metrics: Mapping[str, Any] | None = None, /, *, group: str = "validation", step: int | None = None, **named: Any
) -> None:
    """Record metrics, given by keyword or as a dict. Only rank 0's count, and outside an experiment they are printed.

    A `Loop` or an attached trainer knows the step. Elsewhere it defaults to the number of the group's reports so far.
    """
    if not (isinstance(metrics, Mapping | None) and isinstance(group, str) and group):
        raise ValueError(f"report() was given {metrics!r} for {group!r}. Name the values, as in report(loss=0.3).")
    values = {**(metrics or {}), **named}
    if ReportLog.current is not None:
        ReportLog.current.add(group, values if step is None else values | {"step": step})
    elif values and _is_rank_0():
        steps = None if step is None else as_steps(step)
        steps = _record(group, values, steps)
        if group == "validation" and (client := _client()) is not None:
            if not client.folder.was_done(Mark.ATTACHED) and client.look_for_a_plateau():
                _stop(client)
            else:
                _enter_rungs(client, {"batches": steps} | in_jsons_types(values))


def report_outside_training(metrics: Mapping[str, Any], is_a_test: bool) -> None:
    """Record a trainer's evaluation from before or after its training.

    After a training that has validated, it may be of other data or of the best weights, so it counts as a test.
    """
    client = _client()
    assert client is not None
    if client.spec.split_to_score is not None:  # It is of the weights that the script has built, not the checkpoint's.
        return
    stage = Stage.next_in(client.folder)
    _record("test" if is_a_test or stage.has_validated else "validation", metrics, stage.steps)


def _record(group: str, metrics: Mapping[str, Any], steps: int | None) -> int:
    """Record a report from outside any attached loop, and return its step."""
    values, client = in_jsons_types(metrics), _client()
    stage = Stage.next_in(client.folder) if client else Stage()
    _reports_made[group] += 1
    if steps is None:
        steps = stage.steps if stage.number else _reports_made[group]
    print_line(metrics_line(group, steps, None, values))
    if client is None:
        return steps
    if group == "validation" and not stage.has_validated:  # After a training's own, this may be a test's loss.
        values = with_a_loss(values, client.spec.config.searcher)
    # A script that has caught its pause reports on an unfinished model.
    if client.folder.was_done(Mark.LEAVES) or is_a_repeat(client, stage, group, values):
        return steps
    client.record(group, steps, values)
    _plots(client).add(group, steps, values)  # The first one is slow, and so comes before the pace is timed.
    if not stage.number:  # After an attached loop, the time that it took is known better.
        client.pace.note(client.steps)
    return steps


def _enter_rungs(client: AttemptClient, values: dict[str, Any]) -> None:
    searcher, rungs = client.spec.config.searcher, client.spec.rungs
    # In a script that has an attached loop, a report from before or after that loop enters no rung.
    is_beside_a_loop = client.folder.was_done(Mark.ATTACHED) or (
        os.environ.get("HARNESS_SEED") and searcher.unit not in values
    )
    if rungs and isinstance(value := values.get(searcher.metric), int | float) and not is_beside_a_loop:
        now = rung_position(searcher, values)
        # After the last rung the script has only to finish, as by saving its model.
        client.reach_rungs(sum(rung <= now for rung in rungs), value, waits=now < rungs[-1])
        if client.is_held:
            _stop(client)


def _stop(client: AttemptClient) -> None:
    client.note_pause()
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        exit_for_a_pause(client.folder, own_node(client.spec))
    client.folder.request_stop()  # The worker then sends SIGTERM, on which the script may save.


def _is_rank_0() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return all(os.environ.get(name, "0") in ("0", "-1") for name in ("RANK", "LOCAL_RANK"))


@functools.cache
def _client() -> AttemptClient | None:
    folder = AttemptFolder.of_this_process()
    return AttemptClient(folder, rank=0) if folder else None


@functools.cache
def _plots(client: AttemptClient) -> Plots:
    plots = Plots(client.spec.tensorboard)
    atexit.register(plots.close)
    atexit.register(client.finish_pace)
    return plots
