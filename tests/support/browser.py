"""Drives the dashboard's page in Chromium, and fails on a line in its console or an answer outside the schema."""

import contextlib
import csv
import os
import shutil

# Without these, Chromium calls home as it starts.
FLAGS = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
SECONDS = 120
NOTE_ANSWERS = """
const realFetch = fetch;
window.fetch = async (url, options) => {
    const response = await realFetch(url, options);
    noteAnswer(options?.method ?? "GET", url, response.status, await response.clone().text());
    return response;
};
"""


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=SECONDS * 1000)
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*FLAGS.split(), "--disable-gpu"])


class Tab:
    def __init__(self, browser, dashboard, url=None, **options):
        self.dashboard, self.url = dashboard, url or dashboard.url
        self.page = browser.new_context(**{"viewport": {"width": 1400, "height": 900}} | options).new_page()
        self.page.set_default_timeout(SECONDS * 1000)
        assert dashboard.document  # It is fetched now, since the server may be gone by the end.
        self.complaints = []
        self._answers = []
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(error.stack))
        self.page.on("dialog", lambda dialog: (self.complaints.append("a script has run"), dialog.dismiss()))
        self.page.on("request", self._check_stays_here)
        self.page.expose_function("noteAnswer", lambda *answer: self._answers.append(answer))
        self.page.add_init_script(NOTE_ANSWERS)
        self.page.goto(f"{self.url}?token={dashboard.token}")
        self.settle()

    def _check_stays_here(self, request):
        if not request.url.removeprefix("blob:").startswith(self.url):
            self.complaints.append(f"it asks for {request.url}")

    def go(self, route):
        self.page.evaluate(
            """route => new Promise(done => {
                if (location.hash === route) return done();
                addEventListener("hashchange", () => done(), { once: true });
                location.hash = route;
            })""",
            f"#{route}",
        )
        self.settle()

    def settle(self):
        """Wait until the screen has all its data, and has drawn it."""
        self.page.wait_for_selector("main[aria-busy=false]", state="attached")
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def reload(self):
        self.page.reload()
        self.settle()

    def button(self, name):
        """An open dialog's buttons come before the page's."""
        scope = self.page.locator("dialog") if self.page.locator("dialog").count() else self.page
        return scope.get_by_role("button", name=name, exact=True).first

    def press(self, name):
        self.button(name).click()

    def confirm(self, name):
        self.page.locator("dialog").get_by_role("button", name=name, exact=True).click()
        self.page.wait_for_selector("dialog", state="detached")

    def expect(self, selector):
        from playwright.sync_api import expect

        return expect(self.page.locator(selector))

    def rows(self, table):
        self.settle()
        script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        return self.page.locator(f'table[aria-label="{table}"] tbody tr').evaluate_all(script)

    def chart(self, name):
        return self.page.get_by_role("img", name=f"Chart of {name}", exact=True)

    def spec(self, name):
        """Return what the chart has been given to draw."""
        self.settle()
        return self.chart(name).evaluate("chart => JSON.parse(JSON.stringify(chart.current))")

    def drag(self, element, start, end):
        """Drag between two points, each given as shares of the element's width and height."""
        element.scroll_into_view_if_needed()
        box = element.bounding_box()
        for (x, y), action in ((start, self.page.mouse.down), (end, self.page.mouse.up)):
            self.page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            action()

    def save(self, button):
        with self.page.expect_download() as download:
            self.press(button)
        return download.value.path()

    def save_csv(self, what):
        with self.save(f"Save {what} as CSV").open(newline="") as file:
            return list(csv.DictReader(file))

    def expect_a_refusal(self, status):
        """Chromium itself reports each answer that is an error."""
        assert self.complaints, "no request was refused"
        self.complaints[:] = [each for each in self.complaints if f"status of {status}" not in each]

    def close(self):
        self.page.context.close()
        assert self.complaints == []
        assert self._answers
        for method, url, status, text in set(self._answers):
            if not url.endswith("openapi.json"):
                self.dashboard.check(method, f"/{url.partition('?')[0]}", status, "application/json", text)
