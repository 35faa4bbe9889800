"""The routes that show and steer experiments."""

from typing import Annotated

from fastapi import Query
from pydantic import Field, StringConstraints

from harness.config.sections.base import LARGEST_COUNT
from harness.service import control, deleting
from harness.service.connection import command, look
from harness.service.queries import importance, queue
from harness.service.queries.charts import rungs, search_space
from harness.service.queries.lists import code, experiments, leaderboard
from harness.service.queries.overviews import experiment
from harness.service.queries.views import Importance, Listing, ProvenanceView
from harness.service.steering import going_on, own_environment
from harness.service.steering.going_on import Notes
from harness.web.api.routing import Body, Id, OptionalId, Paging, Search, router_for

router = router_for("Experiments")

_Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
_NUMBER = r"-?\d{1,30}(\.\d{1,30})?([eE][+-]?\d{1,3})?"
_Interval = Annotated[str, StringConstraints(pattern=rf"^\d{{1,4}}:{_NUMBER}:{_NUMBER}$")]


class ExperimentChanges(Body):
    """Whatever is left out stays as it is."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)] | None = None
    description: Annotated[str, StringConstraints(max_length=10_000)] | None = None
    labels: Annotated[list[_Label], Field(max_length=100)] | None = None
    priority: Annotated[int, Field(ge=0, le=LARGEST_COUNT)] | None = None
    """A smaller one is more urgent. Only an experiment that has not ended takes it."""
    archived: bool | None = None


class Continuation(Body):
    config: str | None = None
    """The whole YAML that GET gave, edited. Left out, the config stays as it is."""


@router.get("/experiments")
def list_experiments(
    page: Paging,
    search: Search = "",
    state: experiments.StateFilter | None = None,
    label: Annotated[tuple[str, ...], Query(description="It has to have each.")] = (),
    archived: bool = False,
    sort: experiments.SortKey = "id",
    descending: bool = True,
) -> Listing[experiments.ExperimentRow]:
    """List the experiments, newest first. With `archived`, list those that are archived instead."""
    return look(experiments.listing, page, search, state, label, archived, sort, descending)


@router.get("/labels")
def list_labels(page: Paging) -> Listing[experiments.Label]:
    """List the labels, most used first."""
    return look(experiments.labels_in_use, page)


@router.get("/experiments/{experiment_id}")
def get_experiment(experiment_id: Id) -> experiment.ExperimentOverview:
    """Describe an experiment, without its trials."""
    return look(experiment.overview, experiment_id)


@router.patch("/experiments/{experiment_id}")
def change_experiment(experiment_id: Id, changes: ExperimentChanges) -> experiment.ExperimentOverview:
    """Change its name, description, labels or priority, or archive it. Either all changes are made, or none."""
    titles = changes.model_dump(include={"name", "description", "labels"}, exclude_none=True)
    command(control.change, experiment_id, titles, changes.priority, changes.archived)
    return look(experiment.overview, experiment_id)


@router.delete("/experiments/{experiment_id}")
def delete_experiment(experiment_id: Id) -> Notes:
    """Delete an experiment that has ended or is paused, with its checkpoints, logs and metrics."""
    own = look(own_environment.of_experiment, experiment_id)
    return Notes(notes=own.command_on_its_files(deleting.delete_experiment, experiment_id))


@router.get("/experiments/{experiment_id}/leaderboard")
def get_leaderboard(
    experiment_id: Id,
    page: Paging,
    within: Annotated[
        tuple[_Interval, ...], Query(description="AXIS:LOW:HIGH of the search space. One for each axis has to hold.")
    ] = (),
    sort: Annotated[str, Query(pattern=r"^(rank|trial|[0-9]{1,4})$", description="Or the number of an axis.")] = "rank",
    descending: bool = False,
) -> leaderboard.Leaderboard:
    """List its samples, best first. A sample is one choice of hyperparameters, with a trial for each seed."""
    parts = (each.split(":") for each in within)
    intervals = [search_space.Interval(int(axis), float(low), float(high)) for axis, low, high in parts]
    key: leaderboard.SortKey = "rank" if sort == "rank" else "trial" if sort == "trial" else int(sort)
    return look(leaderboard.leaderboard, experiment_id, page, intervals, key, descending)


@router.get("/experiments/{experiment_id}/search-space")
def get_search_space(
    experiment_id: Id, most: Annotated[int, Query(ge=1, le=20_000)] = 1000
) -> search_space.SearchSpace:
    """Give the samples' coordinates. Of more than `most`, every so many are taken, from the best on."""
    return look(search_space.search_space, experiment_id, most)


@router.get("/experiments/{experiment_id}/importance")
def get_importance(experiment_id: Id) -> Importance:
    """Tell which hyperparameters mattered, or why that is not known."""
    return look(importance.of_experiment, experiment_id)


@router.get("/experiments/{experiment_id}/rungs")
def get_rungs(experiment_id: Id) -> rungs.Rungs:
    """Count the samples at each rung of a halving search."""
    return look(rungs.rungs, experiment_id)


@router.get("/experiments/{experiment_id}/config")
def get_config(experiment_id: Id) -> experiment.ConfigView:
    """Give the config, with every default and no secret."""
    return look(experiment.config_of, experiment_id)


@router.get("/experiments/{experiment_id}/provenance")
def get_provenance(experiment_id: Id, version: OptionalId = None) -> ProvenanceView | None:
    """Tell the commit, the command and the packages of a version of its code. Release 0.1.0 recorded none."""
    return look(experiment.provenance_of, experiment_id, version)


@router.get("/experiments/{experiment_id}/files")
def list_files(
    experiment_id: Id, page: Paging, version: OptionalId = None, search: Search = ""
) -> Listing[code.CodeFile]:
    """List the files of its code."""
    return look(code.files, experiment_id, version, search, page)


@router.get("/experiments/{experiment_id}/files/{file_id}")
def get_file(experiment_id: Id, file_id: str, version: OptionalId = None) -> code.CodeText:
    """Give a file's text, unless it is private, large or no text."""
    return look(code.text_of, experiment_id, version, file_id)


@router.get("/experiments/{experiment_id}/pause")
def get_losses_of_a_pause(experiment_id: Id) -> Notes:
    """Name the running trials that a pause would cost their work, since they have never saved."""
    return Notes(notes=look(queue.lost_in_a_pause, experiment_id))


@router.post("/experiments/{experiment_id}/pause")
def pause_experiment(experiment_id: Id) -> experiment.ExperimentOverview:
    """Checkpoint at the next optimizer step, and free the slots."""
    command(control.pause, experiment_id)
    return look(experiment.overview, experiment_id)


@router.post("/experiments/{experiment_id}/activate")
def activate_experiment(experiment_id: Id) -> experiment.ExperimentOverview:
    """Resume a paused experiment, with its own Python and variables."""
    look(own_environment.of_experiment, experiment_id).command(going_on.activate, experiment_id)
    return look(experiment.overview, experiment_id)


@router.post("/experiments/{experiment_id}/cancel")
def cancel_experiment(experiment_id: Id) -> experiment.ExperimentOverview:
    """Checkpoint, and end the experiment."""
    command(control.cancel, experiment_id)
    return look(experiment.overview, experiment_id)


@router.post("/experiments/{experiment_id}/kill")
def kill_experiment(experiment_id: Id) -> experiment.ExperimentOverview:
    """End the experiment at once, without a checkpoint."""
    command(control.kill, experiment_id)
    return look(experiment.overview, experiment_id)


@router.get("/experiments/{experiment_id}/continue")
def get_config_to_continue_with(experiment_id: Id) -> going_on.EditableConfig:
    """Give the config to edit for a continuation."""
    return look(going_on.config_to_continue_with, experiment_id)


@router.post("/experiments/{experiment_id}/continue")
def continue_experiment(experiment_id: Id, continuation: Continuation | None = None) -> Notes:
    """Train on from the last checkpoint of an experiment that has ended or is paused, with its own Python."""
    own = look(own_environment.of_experiment, experiment_id)
    return own.command(going_on.continue_, experiment_id, continuation.config if continuation else None)
