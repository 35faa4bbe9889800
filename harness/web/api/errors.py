"""Answers every failure with a status and a sentence."""

from collections.abc import Callable
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from harness.config.problems import shortened
from harness.errors import InputError, NotFound
from harness.service.failures import EXPECTED, message_of
from harness.text import printable


class Problem(TypedDict):
    detail: str


RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is refused, and nothing has changed."},
    "5XX": {"model": Problem, "description": "It could not be done."},
}


def _problem(status: int, message: str) -> JSONResponse:
    return JSONResponse(Problem(detail=printable(message)), status)


def _explained(status: int) -> Callable[[Request, Any], JSONResponse]:
    return lambda _, error: _problem(status, message_of(error))


def _invalid(_: Request, error: RequestValidationError) -> JSONResponse:
    """Name each wrong argument. A body's values are not repeated, since a config may hold secrets."""
    sentences = []
    for fault in error.errors()[:10]:
        place, *path = fault["loc"]
        name = shortened(".".join(step for step in path if isinstance(step, str))) or f"The {place}"
        given = f" is {shortened(fault['input'])!r}" if place != "body" and isinstance(fault["input"], str) else ""
        sentences.append(f"{name}{given}: {fault['msg']}.")
    return _problem(422, "\n".join(sentences))


HANDLERS: dict[Any, Any] = {
    RequestValidationError: _invalid,
    NotFound: _explained(404),
    InputError: _explained(400),
    **dict.fromkeys(EXPECTED, _explained(503)),
    Exception: lambda _, error: _problem(500, f"The dashboard has a bug ({type(error).__name__}). See its terminal."),
}
