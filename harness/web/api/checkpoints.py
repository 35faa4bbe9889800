"""The routes that list, download and export checkpoints."""

from typing import Annotated

from pydantic import StringConstraints
from starlette.responses import StreamingResponse

from harness.service.connection import look
from harness.service.queries.lists import checkpoints
from harness.service.queries.views import Listing
from harness.service.steering import own_environment, prepared_files
from harness.web.api.routing import Body, OptionalId, Paging, router_for

router = router_for("Checkpoints")

_BYTES = "application/octet-stream"


class DownloadRequest(Body):
    format: prepared_files.Format = "checkpoint"
    """`checkpoint` is a copy of it, and the others are those of `harness checkpoint export`."""
    model: Annotated[str, StringConstraints(max_length=1000)] | None = None
    """The model to export in the `huggingface` format when the checkpoint holds several, such as models/1."""


@router.get("/checkpoints")
def list_checkpoints(
    page: Paging,
    experiment: OptionalId = None,
    trial: OptionalId = None,
    sort: checkpoints.SortKey = "created",
    descending: bool = True,
) -> Listing[checkpoints.CheckpointRow]:
    """List the checkpoints that are kept, newest first. By `metric`, ascending puts each experiment's best first."""
    return look(checkpoints.listing, page, experiment, trial, sort, descending)


@router.post("/checkpoints/{uuid}/downloads")
def prepare_download(uuid: str, download: DownloadRequest | None = None) -> prepared_files.Prepared:
    """Check and copy a checkpoint, or export it, and give the id by which the file is fetched."""
    download, own = download or DownloadRequest(), look(own_environment.of_checkpoint, uuid)
    return own.command_on_its_files(prepared_files.prepare, uuid, download.format, download.model)


@router.get("/downloads/{download_id}", response_class=StreamingResponse, responses={200: {"content": {_BYTES: {}}}})
def fetch_download(download_id: str) -> StreamingResponse:
    """Give a prepared file, with a folder as a zip file. It is then deleted."""
    file = look(prepared_files.prepared_file, download_id)
    return StreamingResponse(file.take(), 200, {"Content-Disposition": f'attachment; filename="{file.name}"'}, _BYTES)
