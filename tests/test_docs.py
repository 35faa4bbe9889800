"""Holds the docs to the code: their links, the signatures that they show, and the messages that they quote."""

import ast
import inspect
import pkgutil
import re
from operator import attrgetter

import pytest

from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")])
PYTHON_API = ROOT / "docs/reference/python-api.md"
TROUBLESHOOTING = ROOT / "docs/reference/troubleshooting.md"


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_in(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    return [target for target in targets if "://" not in target]


def anchors_in(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert [link for link in links_in(page) if not resolves(page, link)] == []


def test_the_readme_links_every_page():
    linked = {ROOT / link for link in links_in(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def parameters_of(function):
    """Return the signature as the docs write it, without `self` and annotations."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def test_the_python_api_shows_the_real_signatures():
    """A section's heading names a module or a class, and the first column of its tables names the members."""
    sections = re.findall(r"^#+ `([\w.]+)`\n(.*?)(?=^#|\Z)", PYTHON_API.read_text(), re.DOTALL | re.MULTILINE)
    assert sections
    for owner, text in sections:
        first_column = " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))
        for name, shown in re.findall(r"`([\w.]+)(\(.*?\))?`", first_column):
            member = attrgetter(name)(pkgutil.resolve_name(owner))
            if shown:
                assert shown == parameters_of(member), f"{owner}.{name}"


@pytest.mark.parametrize("module", ["trial_api", "harness", "harness.client"])
def test_the_python_api_names_every_export(module):
    text = PYTHON_API.read_text()
    exports = pkgutil.resolve_name(module).__all__
    assert [name for name in exports if not re.search(rf"[`.]{name}[`(]", text)] == []


def test_troubleshooting_quotes_real_messages():
    strings = []
    for file in [*ROOT.glob("harness/**/*.py"), *ROOT.glob("trial_api/**/*.py")]:
        nodes = ast.walk(ast.parse(file.read_text()))
        strings += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    source = "\n".join(strings)
    quotes = re.findall(r"^> `(.*)`$", TROUBLESHOOTING.read_text(), re.MULTILINE)
    assert quotes
    fragments = [fragment.strip() for quote in quotes for fragment in quote.split("...")]
    assert [fragment for fragment in fragments if fragment not in source] == []
