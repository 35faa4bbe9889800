"""Which of a script's variables a checkpoint has to hold."""

import inspect
import runpy
import textwrap

import pytest

from harness.integrations.loop.source import place_of


@pytest.mark.parametrize(
    ("body", "after", "live"),
    [
        ("a = 1; print(a)", "", ""),
        ("a += 1", "", "a"),
        ("print(a); a = 1", "", "a"),
        ("a = 1", "print(a)", "a"),
        ("a = 1", "a = 2; print(a)", ""),
        ("if c: a = 1\nprint(a)", "", "ac"),
        ("if c: a = 1\nelse: a = 2\nprint(a)", "", "c"),
        ("if c:\n    a = 1\n    print(a)", "", "c"),
        ("with c as b:\n    a = b\nprint(a)", "", "c"),
        ("a.x = 1; b[0] = 1; print(a, b)", "", "ab"),
        ("a[0] = 1\nprint(a)", "", "a"),
        ("c.x = a = 1\nb[a] = 2", "", "bc"),
        ("for a in c: print(a)", "", "c"),
        ("print([a for a in b])", "", "b"),
        ("try:\n    a = 1\nexcept OSError:\n    print(b)\nprint(a)", "", "ab"),
        ("pass", "def f(b):\n    global c\n    c = a + b", "ac"),
    ],
)
def test_a_variable_is_live_if_it_may_be_read_before_it_is_assigned(tmp_path, body, after, live):
    found = []

    def look():
        found.append(place_of(inspect.currentframe().f_back).live_names)
        raise SystemExit

    (tmp_path / "script.py").write_text(f"for _ in look():\n{textwrap.indent(body, '    ')}\n{after}\n")
    with pytest.raises(SystemExit):
        runpy.run_path(tmp_path / "script.py", {"look": look})
    assert found[0] & set("abc") == set(live)
