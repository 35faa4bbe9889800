"""Who may reach the dashboard."""

import contextlib
import http.client
import re
import socket
import urllib.parse

import psutil
import pytest

from harness.web.address import Address
from tests.support.command import Command
from tests.support.dashboard import Dashboard

PROXY = "https://hub.example/user/me/proxy/8642/"


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    with contextlib.closing(Dashboard(Command(tmp_path_factory.mktemp("guarded")), "--url", PROXY)) as dashboard:
        (listener,) = listeners_of(dashboard)
        dashboard.port, dashboard.url = listener.laddr.port, f"http://{listener.laddr.ip}:{listener.laddr.port}/"
        yield dashboard


def listeners_of(dashboard):
    return [each for each in psutil.Process(dashboard.process.pid).net_connections() if each.status == "LISTEN"]


def ask(dashboard, path="/api/v1/experiments", method="GET", token=True, body=None, **headers):
    """Send the path and the headers exactly as they are given."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", dashboard.port)) as connection:
        connection.request(
            method, path, body, ({"Authorization": f"Bearer {dashboard.token}"} if token else {}) | headers
        )
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def test_it_listens_on_loopback_and_prints_the_address_for_the_browser(dashboard):
    assert dashboard.url.startswith("http://127.0.0.1:")
    assert re.fullmatch(rf"{PROXY}\?token=[\w-]{{43}}", dashboard.printed)


def test_every_route_and_every_file_needs_the_token(dashboard):
    routes = [
        (m.upper(), re.sub(r"{\w+}", "1", path)) for path, own in dashboard.document["paths"].items() for m in own
    ]
    others = "/", "/static/main.js", "/api/v1/openapi.json", "/api/v1/docs", "/nothing"
    for method, path in (*routes, *(("GET", path) for path in others), ("OPTIONS", "/api/v1/experiments")):
        assert ask(dashboard, path, method, token=False).status == 401, path
    for wrong in ("", "Bearer", "Bearer é", f"Basic {dashboard.token}", f"Bearer {dashboard.token[:-1]}"):
        assert ask(dashboard, token=False, Authorization=wrong).status == 401
    refused = ask(dashboard, "/?token=%00%ff", token=False)
    assert (refused.status, refused.getheader("Set-Cookie"), "needs its token" in refused.text) == (401, None, True)


def test_the_url_sets_a_cookie_that_scripts_cannot_read(dashboard):
    page = ask(dashboard, f"/?token={dashboard.token}", token=False)
    cookie, *attributes = page.getheader("Set-Cookie").split("; ")
    assert (page.status, attributes) == (200, ["HttpOnly", "SameSite=Lax"])
    assert "default-src 'none'; script-src 'self';" in page.getheader("Content-Security-Policy")
    assert ask(dashboard, token=False, Cookie=f'other="x; {cookie}').status == 200
    assert ask(dashboard, token=False, Cookie=f"{cookie}x").status == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example:80"}, 403),
        ({"Host": "evil.example@localhost"}, 403),
        ({"Host": "[:"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example", "Sec_Fetch_Site": "same-origin"}, 403),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),  # another user's page on this machine
        ({"Sec_Fetch_Site": "same-site"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # a tunnel
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "hub.example", "Origin": "https://hub.example"}, 200),
        ({"Origin": "https://hub.example"}, 200),  # a proxy that rewrites Host
        ({"Origin": "https://unnamed.example", "Sec_Fetch_Site": "same-origin"}, 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused_even_with_the_token(dashboard, headers, status):
    for method, path in (("GET", "/api/v1/status"), ("POST", "/api/v1/scheduler")):
        response = ask(dashboard, path, method, **headers)
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, None)


def test_a_link_from_another_site_opens_the_page(dashboard):
    assert ask(dashboard, "/", Sec_Fetch_Site="cross-site").status == 200


def test_a_proxy_may_leave_its_prefix_on(dashboard):
    prefix = urllib.parse.urlsplit(PROXY).path
    assert [ask(dashboard, prefix + rest).status for rest in ("", "static/main.js", "api/v1/status")] == [200] * 3


@pytest.mark.parametrize("path", ["/static/../app.py", "/static/%2e%2e/app.py", "/static//etc/passwd", "/static/%00"])
def test_no_path_leads_out_of_the_pages_files(dashboard, path):
    assert ask(dashboard, path).status == 404


def test_a_request_past_the_limit_is_refused_unread(dashboard):
    refused = ask(dashboard, "/api/v1/trials/1/fork", "POST", Content_Length="2000000")
    assert (refused.status, "the limit is 1,048,576" in refused.text) == (413, True)
    assert ask(dashboard, "/api/v1/trials/1/fork", "POST", Transfer_Encoding="chunked").status == 411


def test_on_every_address_it_answers_to_addresses_and_to_the_machines_name():
    address = Address("0.0.0.0", "0.0.0.0", 1)
    names = "192.0.2.7:1", "[2001:db8::1]", socket.gethostname(), "evil.example", "192.0.2.7.evil.example"
    assert list(map(address.answers_to, names)) == [True, True, True, False, False]
    assert not Address("127.0.0.1", "127.0.0.1", 1).answers_to("192.0.2.7")


def test_a_port_that_is_taken_and_a_url_that_is_none_are_named(harness, dashboard):
    assert f"port {dashboard.port}: Address already in use. Change --port" in harness(
        "ui", "--port", dashboard.port, expect=2
    )
    assert "--url is 'hub.example/x'. Give the address" in harness("ui", "--url", "hub.example/x", expect=2)
