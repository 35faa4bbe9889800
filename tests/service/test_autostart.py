"""`harness autostart`, against stand-ins for crontab and systemctl that keep their state in the test's folder."""

import shlex
import subprocess

import pytest

from tests.scheduler.test_dead_ends import WAITS
from tests.support.lab import wait_for

CRONTAB = """
test "$1" = - && exec cat > "$HOME/crontab"
cat "$HOME/crontab" 2>/dev/null || { echo no crontab for you >&2; exit 1; }
"""
RECORDS = 'echo "$@" >> "$HOME/calls"'
REFUSES = "echo 'Access denied' >&2; exit 1"


@pytest.fixture
def system(harness):
    """Return a function that sets what each program does. No real one is on the path."""
    (programs := harness.folder / "programs").mkdir()
    harness.home = harness.folder / '100% $HOME\'s "runs"'
    harness.environment |= {"HOME": str(harness.folder), "XDG_CONFIG_HOME": "", "HARNESS_HOME": str(harness.home)}
    harness.environment["PATH"] = f"{programs}:{harness.environment['PATH']}"

    def set_up(systemctl=REFUSES, loginctl=REFUSES, crontab=REFUSES):
        for name, script in {"systemctl": systemctl, "loginctl": loginctl, "crontab": crontab}.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)

    return set_up


@pytest.mark.slow
def test_with_cron_an_experiment_goes_on_after_a_reboot_and_other_lines_stay(harness, system):
    system(systemctl=RECORDS, crontab=CRONTAB)
    (crontab := harness.folder / "crontab").write_text(own := "# mine\n\n0 * * * * backup\n")
    for _ in range(2):
        assert "crontab" in harness("autostart", "on")
    line = crontab.read_text().removeprefix(f"{own}@reboot ")
    assert (line.count("\n"), line.count("%"), line.count("\\%")) == (1, 1, 1)
    harness("experiment", "create", harness.config(WAITS))
    harness.wait_until_held()
    harness.kill_everything()
    harness.release()
    subprocess.run(["/bin/sh", "-c", line.replace("\\%", "%")], env={"PATH": "/usr/bin:/bin"}, check=True)
    wait_for(lambda: "completed" in "".join(file.read_text() for file in harness.home.glob("**/events.jsonl")))
    assert harness.json("autostart", "status")["on"]
    harness("autostart", "off")
    assert (crontab.read_text(), harness.json("autostart", "status")) == (own, {"on": False, "means": None})


def test_with_systemd_a_unit_is_enabled_and_the_user_lingers(harness, system):
    system(systemctl=RECORDS, loginctl=RECORDS)
    harness("autostart", "on")
    (unit,) = harness.folder.glob(".config/systemd/user/*.service")
    command = next(line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    assert shlex.split(command)[-1] == str(harness.home).replace("%", "%%").replace("$", "$$")
    harness("autostart", "off")
    calls = [line.split()[1] for line in (harness.folder / "calls").read_text().splitlines()]
    assert (calls, unit.exists()) == (["show-environment", "enable-linger", "enable", "disable"], False)


def test_a_crontab_that_cannot_be_read_is_not_overwritten(harness, system):
    system(crontab=f'test "$1" = - && touch "$HOME/overwritten"; {REFUSES}')
    assert "`crontab -l` failed: Access denied" in harness("autostart", "on", expect=1)
    assert not (harness.folder / "overwritten").exists()
