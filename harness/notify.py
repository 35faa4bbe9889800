"""Sends one notice: `python -m harness.notify`, with the order as JSON on its input. It prints what went wrong."""

import html
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_SECONDS_FOR_A_COMMAND = 60
_SECONDS_FOR_A_POST = 10
_PAUSES_BETWEEN_POSTS = (0, 2, 10)


def run_command(line: str, notice: dict[str, Any], folder: Path) -> str | None:
    """Run the line, and return its fault. The notice reaches it only as data, so the shell never parses it."""
    variables = {f"HARNESS_{name.upper()}": str(value) for name, value in notice.items()}
    process = subprocess.Popen(
        ["/bin/sh", "-c", 'eval "$HARNESS_NOTIFY_COMMAND"'],  # `ps` would show the line, which may hold an address.
        env=os.environ | variables | {"HARNESS_NOTIFY_COMMAND": line},
        cwd=folder if folder.is_dir() else "/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        process.communicate(f"{json.dumps(notice)}\n".encode(), _SECONDS_FOR_A_COMMAND)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return f"notify.command was killed after {_SECONDS_FOR_A_COMMAND} seconds."
    return f"notify.command exited with code {process.returncode}." if process.returncode else None


def post(url: str, notice: dict[str, Any]) -> str | None:
    """Post the notice, and return its fault. No error's text is quoted, since it would show the address."""
    import requests

    # Slack reads &, < and > as markup, so that a name such as <!channel> would alert everyone.
    body = notice | {"text": html.escape(notice["message"], quote=False)}
    for pause in _PAUSES_BETWEEN_POSTS:
        time.sleep(pause)
        try:
            with requests.post(
                url, json=body, timeout=_SECONDS_FOR_A_POST, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except (OSError, ValueError) as error:
            fault = f"could not be reached ({type(error).__name__})"
            continue
        if status < 300:
            return None
        fault = f"answered with status {status}"
        if status < 500 and status != 429:
            break
    return f"notify.webhook {fault}."


def main() -> None:
    request = json.load(sys.stdin)
    signal.alarm(2 * _SECONDS_FOR_A_COMMAND)  # A server may answer so slowly that no single read times out.
    os.environ.clear()
    os.environ.update(request["variables"])  # They name the user's proxy and programs.
    command, webhook = request["notify"]["command"], request["notify"]["webhook"]
    with ThreadPoolExecutor() as threads:
        sent = [threads.submit(run_command, command, request["notice"], Path(request["folder"]))] if command else []
        if webhook:
            sent.append(threads.submit(post, webhook, request["notice"]))
    for fault in filter(None, (each.result() for each in sent)):
        print(f"You were not notified: {fault}")


if __name__ == "__main__":
    main()
