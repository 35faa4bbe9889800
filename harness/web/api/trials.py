"""The routes that show, compare, fork and end trials."""

from typing import Annotated

from fastapi import Query
from pydantic import Field
from starlette.responses import Response

from harness.config.sections.base import LARGEST_COUNT
from harness.service import control
from harness.service.connection import command, look
from harness.service.forking.create import Forked
from harness.service.queries.comparing import comparison
from harness.service.queries.lists import media
from harness.service.queries.logs import pages as log_pages
from harness.service.queries.overviews import lineage, trial
from harness.service.queries.views import FileChange, Listing
from harness.service.steering import going_on, own_environment
from harness.web.api.routing import MOST_IN_A_PAGE, Body, Id, Number, Paging, Search, router_for

router = router_for("Trials")

_MOST_COMPARED = 50
_Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,18}$")]


class ForkRequest(Body):
    at_batch: Annotated[int, Field(ge=0, le=LARGEST_COUNT)] | None = None
    """Left out, at the newest checkpoint."""
    config: str | None = None
    """The whole YAML that GET gave, edited. Left out, the fork changes nothing."""
    paused: bool = False


@router.get("/trials/{trial_id}")
def get_trial(trial_id: Id) -> trial.TrialOverview:
    """Describe a trial, with its attempts, its latest reports, and the cause of its failure."""
    return look(trial.overview, trial_id)


@router.get("/trials/{trial_id}/logs")
def get_logs(
    trial_id: Id,
    limit: Annotated[int, Query(ge=1, le=MOST_IN_A_PAGE)] = 200,
    before: _Cursor = None,
    after: _Cursor = None,
    rank: Annotated[int | None, Query(ge=0)] = None,
    search: Search = "",
) -> log_pages.LogPage:
    """Give the newest lines of its log. A search reads 8 MB for a page, so go on while `older` is not null."""
    end, start = (log_pages.Cursor(*map(int, each.split("-"))) if each else None for each in (before, after))
    return look(log_pages.log_page, trial_id, log_pages.LogQuery(limit, end, start, rank, search))


@router.get("/trials/{trial_id}/media")
def list_media(trial_id: Id, page: Paging) -> Listing[media.MediaSeries]:
    """List the tags under which it has written images or text for TensorBoard."""
    return look(media.series, trial_id, page)


@router.get("/trials/{trial_id}/media/{kind}")
def list_media_items(trial_id: Id, kind: media.Kind, tag: str, page: Paging) -> Listing[media.MediaItem]:
    """List what it has written under one tag, oldest first."""
    return look(media.items_of, trial_id, kind, tag, page)


@router.get(
    "/trials/{trial_id}/images/{image_id}", response_class=Response, responses={200: {"content": {"image/*": {}}}}
)
def get_image(trial_id: Id, image_id: str) -> Response:
    """Give one of its images."""
    content, media_type = look(media.image, trial_id, image_id)
    return Response(content, media_type=media_type)


@router.get("/trials/{trial_id}/family")
def get_family(trial_id: Id, page: Paging) -> Listing[lineage.Relative]:
    """List the tree of forks and warm starts that it belongs to, from the root, each trial before its descendants."""
    return look(lineage.family, trial_id, page)


@router.get("/trials/{trial_id}/fork")
def get_config_to_fork_with(trial_id: Id) -> going_on.EditableConfig:
    """Give the config to edit for a fork."""
    return look(going_on.config_to_fork_with, trial_id)


@router.post("/trials/{trial_id}/fork")
def fork_trial(trial_id: Id, fork: ForkRequest | None = None) -> Forked:
    """Start an experiment that branches off the trial, with the trial's own Python."""
    fork, own = fork or ForkRequest(), look(own_environment.of_trial, trial_id)
    return own.command(going_on.fork, trial_id, fork.at_batch, fork.config, fork.paused)


@router.post("/trials/{trial_id}/kill")
def kill_trial(trial_id: Id) -> trial.TrialOverview:
    """End a trial at once, without a checkpoint. The rest of its search goes on."""
    command(control.kill_trial, trial_id)
    return look(trial.overview, trial_id)


@router.get("/comparison")
def compare_trials(trial: Annotated[list[Number], Query(max_length=_MOST_COMPARED)]) -> comparison.Comparison:
    """Tell what differs among trials of any experiments."""
    return look(comparison.compare, trial)


@router.get("/trials/{trial_id}/code-changes/{other_id}")
def list_code_changes(trial_id: Id, other_id: Id, page: Paging) -> Listing[FileChange]:
    """List the files in which the other trial's code differs from this one's."""
    changes = look(comparison.code_changes, trial_id, other_id)
    return Listing(items=page.of(changes), total=len(changes))
