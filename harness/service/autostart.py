"""Has the system wake a home's scheduler at boot, through a systemd user unit or a line in the user's crontab."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import platformdirs
import xxhash

from harness.errors import HarnessError, InputError
from harness.service.connection import connected
from harness.store.home import Home
from harness.text import one_line

_SECONDS_FOR_THE_HOME = 3600  # Its disk may be mounted long after the boot.
_SECONDS_FOR_A_PROGRAM = 30
_UNIT = """\
[Unit]
Description=Resume the background experiments of trial-harness

[Service]
Type=simple
ExecStart={command}
# The scheduler and the trials outlive the command. At shutdown they get SIGTERM, on which a trial saves.
RemainAfterExit=yes
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _run(*words: str, text: str | None = None) -> "subprocess.CompletedProcess[str]":
    """Run a program of the system. One that is missing or does not answer counts as having failed."""
    try:
        return subprocess.run(
            words,
            input=text or "",
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=os.environ | {"LC_ALL": "C"},
            timeout=_SECONDS_FOR_A_PROGRAM,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(words, 127, "", "it is not installed" if isinstance(error, OSError) else "")


def _must(*words: str, text: str | None = None) -> str:
    if (done := _run(*words, text=text)).returncode:
        raise HarnessError(f"`{shlex.join(words)}` failed: {one_line(done.stderr.strip()) or 'it gave no reason'}")
    return done.stdout


def _name_of(home: Home) -> str:
    return f"trial-harness-{xxhash.xxh3_64_hexdigest(os.fsencode(home.root))}"


def _command_for(home: Home) -> list[str]:
    words = [sys.executable, "-P", "-m", "harness", "autostart", "resume", str(home.root)]
    for word in words:
        if not word.isprintable() or "\\" in word:
            raise InputError(
                f"{one_line(word)} has a backslash or a control character, which cron misreads. Rename it."
            )
    return words


class Systemd:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.file = Path(platformdirs.user_config_dir(), "systemd", "user", f"{_name_of(home)}.service")
        self.description = f"the systemd user unit {self.file}"

    def is_on(self) -> bool:
        return self.file.exists()

    def turn_on(self) -> None:
        python, *arguments = (each.replace('"', '\\"').replace("%", "%%") for each in _command_for(self._home))
        command = " ".join(f'"{word}"' for word in (python, *(each.replace("$", "$$") for each in arguments)))
        _must("systemctl", "--user", "show-environment")
        # Without this, the user's units start only at a login, and end at the logout.
        _must("loginctl", "--no-ask-password", "enable-linger", str(os.getuid()))
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(_UNIT.format(command=command))
        try:
            _must("systemctl", "--user", "enable", self.file.name)
        except HarnessError:
            self.file.unlink()
            raise

    def turn_off(self) -> None:
        _run("systemctl", "--user", "disable", self.file.name)  # It is not stopped, which would pause its trials.
        self.file.unlink()


class Cron:
    description = "an @reboot line in your crontab"

    def __init__(self, home: Home) -> None:
        self._home = home
        self._mark = f"# {_name_of(home)}"

    def is_on(self) -> bool:
        return self._mark in _run("crontab", "-l").stdout

    def turn_on(self) -> None:
        command = shlex.join(_command_for(self._home)).replace("%", "\\%")
        self._write([*self._other_lines(), f"@reboot {command} {self._mark}"])

    def turn_off(self) -> None:
        self._write(self._other_lines())

    def _other_lines(self) -> list[str]:
        """Return the user's own lines. Any failure but that of having no crontab raises, so that none is lost."""
        listing = "" if "no crontab" in _run("crontab", "-l").stderr else _must("crontab", "-l")
        return [line for line in listing.removesuffix("\n").split("\n") if listing and not line.endswith(self._mark)]

    def _write(self, lines: list[str]) -> None:
        _must("crontab", "-", text="".join(f"{line}\n" for line in lines))


def _means(home: Home) -> list[Systemd | Cron]:
    return [Systemd(home), Cron(home)]


def status() -> str | None:
    """Return what resumes the home's experiments at boot, if anything does."""
    return next((each.description for each in _means(Home.located()) if each.is_on()), None)


def turn_on() -> str:
    """Use the means that is in use already, or else the first that works. Return its description."""
    faults = []
    for means in sorted(_means(Home.open()), key=lambda each: not each.is_on()):
        try:
            means.turn_on()
        except InputError:
            raise
        except HarnessError as error:
            faults.append(f"  {error}")
        else:
            return means.description
    fix = "Install cron, or have an administrator run `loginctl enable-linger` for you."
    raise HarnessError("\n".join(["Neither systemd nor cron can start anything at boot for you here:", *faults, fix]))


def turn_off() -> None:
    for means in _means(Home.located()):
        if means.is_on():
            means.turn_off()


def resume(root: Path) -> None:
    """Wake the home's scheduler. A home that is not there yet is waited for, and never created on its mount point."""
    deadline = time.monotonic() + _SECONDS_FOR_THE_HOME
    while not os.path.exists(Home(root).experiments):  # noqa: PTH110 (Path's raises if the disk does not answer)
        if time.monotonic() > deadline:
            raise HarnessError(f"There is no home at {root}. Run `harness autostart off` with it as HARNESS_HOME.")
        time.sleep(2)
    os.environ["HARNESS_HOME"] = str(root)
    with connected():
        pass
