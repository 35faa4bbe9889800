"""Lets a request through only if it has the token, and comes from the dashboard's own page or from no page at all."""

import hashlib
import secrets
import socket
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harness.config.problems import shortened
from harness.config.yaml.reader import MAX_BYTES
from harness.web.address import Address

_LOCKED_PAGE = Path(__file__).with_name("locked.html")
_HEADERS = {
    # Only the page's own files run, so a text that slipped through as markup could do nothing.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LOCKED_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'self'"
)


class Guard:
    def __init__(self, app: ASGIApp, address: Address, token: str) -> None:
        self._app, self._address, self._token = app, address, token
        # A browser keeps cookies by host and not by port, so two dashboards behind tunnels need two names.
        self._cookie = f"harness-{hashlib.sha256(f'{socket.gethostname()} {address.port}'.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(self._without_the_prefix(scope))
        refusal = self._refusal_of(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if refusal is None and self._is_the_token(request.query_params.get("token")):
                    # Without a Path, the cookie applies to the page's own folder, whatever a proxy has put before it.
                    headers.append("Set-Cookie", f"{self._cookie}={self._token}; HttpOnly; SameSite=Lax")
            await send(message)

        await (refusal or self._app)(request.scope, receive, send_with_headers)

    def _without_the_prefix(self, scope: Scope) -> Scope:
        """Some proxies take their prefix off the path, and others leave it on."""
        prefix = self._address.prefix
        return (
            {**scope, "path": scope["path"].removeprefix(prefix)} if scope["path"].startswith(f"{prefix}/") else scope
        )

    def _refusal_of(self, request: Request) -> Response | None:
        headers = request.headers
        host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
        if not self._address.answers_to(host):
            fix = (
                "If that is your proxy or this machine's name, start `harness ui` with --url and the browser's address."
            )
            return _refuse(403, f"The dashboard does not answer to the name {shortened(host)!r}. {fix}")
        # No page can forge Sec-Fetch-Site, which tells the truth where a proxy has rewritten Host.
        is_foreign = origin is not None and site != "same-origin" and not self._address.is_own_origin(origin, host)
        is_a_followed_link = request.method == "GET" and request.scope["path"] == "/"
        if is_foreign or (site in ("same-site", "cross-site") and not is_a_followed_link):
            fix = "If that is your proxy, start `harness ui` with --url and the browser's address."
            return _refuse(
                403, f"The request comes from {shortened(origin or 'another site')}, not from the dashboard. {fix}"
            )
        if not self._has_the_token(request):
            return _locked(request)
        if "transfer-encoding" in headers:
            return _refuse(411, "The request does not say how long it is. Send a Content-Length.")
        if (length := int(headers.get("content-length", 0))) > MAX_BYTES:
            return _refuse(413, f"The request has {length:,} bytes, and the limit is {MAX_BYTES:,}. Send less.")
        return None

    def _has_the_token(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = request.cookies.get(self._cookie), request.query_params.get("token")
        return any(map(self._is_the_token, (*given, bearer if scheme.lower() == "bearer" else None)))

    def _is_the_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").strip().encode(), self._token.encode())


def _refuse(status: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status)


def _locked(request: Request) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"}
    if request.scope["path"] == "/":
        return HTMLResponse(_LOCKED_PAGE.read_bytes(), 401, challenge | {"Content-Security-Policy": _LOCKED_POLICY})
    message = (
        "This needs the token that `harness ui` has printed. Open that URL, or send `Authorization: Bearer TOKEN`."
    )
    return JSONResponse({"detail": message}, 401, challenge)
