"""Puts the API and the page together, and serves them."""

import logging
import socket
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

import harness
from harness.web.address import Address
from harness.web.api import charts, checkpoints, experiments, home, trials
from harness.web.api.errors import HANDLERS
from harness.web.guard import Guard

_STATIC = Path(__file__).with_name("static")
_SECONDS_TO_FINISH_REQUESTS = 2
_DESCRIPTION = """\
Every request needs the token that `harness ui` prints, as `Authorization: Bearer TOKEN`.
A GET changes nothing, but a download is deleted once it is fetched.
NaN and the infinities are written as the strings "NaN", "Infinity" and "-Infinity"."""


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the token, which the guard checks before any route is chosen."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
        return schema


def create_app() -> FastAPI:
    app = _App(
        title="trial-harness",
        version=harness.__version__,
        description=_DESCRIPTION,
        openapi_url="/api/v1/openapi.json",
        docs_url=None,  # FastAPI's own pages load their scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,  # A redirect would leave a proxy's prefix.
        routes=[route for part in (home, experiments, trials, charts, checkpoints) for route in part.router.routes],
        exception_handlers=HANDLERS,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},  # A URL has the token.
    )
    app.add_route("/", lambda _: FileResponse(_STATIC / "index.html"), include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    return app


def serve(listener: socket.socket, address: Address, token: str) -> None:
    """Serve until SIGINT or SIGTERM."""
    config = uvicorn.Config(
        Guard(create_app(), address, token),
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        access_log=False,  # It would show the token.
        log_level="error",
        timeout_keep_alive=60,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH_REQUESTS,
    )
    server = uvicorn.Server(config)
    # A request that the shutdown cuts off is no bug.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])
