"""What all routes share: how an answer is written, and the usual arguments."""

import functools
import json
import time
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from harness.config.sections.base import LARGEST_COUNT
from harness.formats import strict_json
from harness.records import Page
from harness.web.api.errors import RESPONSES

MOST_IN_A_PAGE = 1000

Number = Annotated[int, Field(ge=1, le=LARGEST_COUNT)]
Id = Annotated[int, Path(ge=1, le=LARGEST_COUNT)]
OptionalId = Annotated[int | None, Query(ge=1, le=LARGEST_COUNT)]
Search = Annotated[str, Query(max_length=1000, description="Text to look for, in any case.")]


async def _page(
    offset: Annotated[int, Query(ge=0, le=LARGEST_COUNT)] = 0,
    limit: Annotated[int, Query(ge=1, le=MOST_IN_A_PAGE)] = 50,
) -> Page:
    return Page(offset, limit)


Paging = Annotated[Page, Depends(_page)]


class Body(BaseModel):
    """A mistyped key is refused, since it would otherwise change nothing and say nothing."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class _Route(APIRoute):
    """Writes an answer as the commands write JSON. FastAPI's own way would turn a NaN into null."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        @functools.wraps(endpoint)
        def answer(**arguments: Any) -> Response:
            began = time.thread_time()
            result = endpoint(**arguments)
            if isinstance(result, Response):
                return result
            text = json.dumps(strict_json(result), separators=(",", ":"))
            # The page polls less often where an answer is costly.
            cost = {"Server-Timing": f"cpu;dur={(time.thread_time() - began) * 1000:.1f}"}
            return Response(text, headers=cost, media_type="application/json")

        super().__init__(path, answer, **options)


def router_for(tag: str) -> APIRouter:
    return APIRouter(
        prefix="/api/v1",
        tags=[tag],
        route_class=_Route,
        responses=RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
