"""The routes about the home as a whole."""

from starlette.responses import RedirectResponse

from harness.service import connection
from harness.service.connection import look
from harness.service.queries import queue
from harness.service.queries.overviews import home
from harness.service.queries.views import QueueView
from harness.web.api.routing import Paging, router_for

router = router_for("Home")


class QueuePage(QueueView):
    total_waiting: int


@router.get("/status")
def get_status() -> home.HomeStatus:
    """Tell whether anything has changed or is running. It is cheap enough to poll."""
    return look(home.status)


@router.get("/queue")
def get_queue(page: Paging) -> QueuePage:
    """Tell who holds each slot, and give a page of those who wait, in the order in which they will be served."""
    view = look(queue.describe_queue)
    waiting = view["waiting"]
    return QueuePage(
        running=view["running"], free_slots=view["free_slots"], waiting=page.of(waiting), total_waiting=len(waiting)
    )


@router.post("/scheduler")
def start_scheduler() -> home.HomeStatus:
    """Start a scheduler if there is work and none is running, as after a reboot."""
    return connection.query(home.status)


@router.get("/docs", include_in_schema=False)
def show_the_reference() -> RedirectResponse:
    return RedirectResponse("../../#/api")
