"""Runs a command in a process with an experiment's own Python and variables, and none of the caller's."""

import json
import os
import pkgutil
import pwd
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from harness.errors import HarnessError, InputError, NotFound, cause_of
from harness.records import Launch
from harness.service import connection
from harness.service.failures import EXPECTED, message_of
from harness.service.queries.checkpoints import kept_checkpoint
from harness.store.store import Store

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_ERRORS = {kind.__name__: kind for kind in (NotFound, InputError, HarnessError)}
_BEGUN = "begun"


@dataclass(frozen=True)
class OwnEnvironment:
    experiment_id: int
    python: str
    variables: dict[str, str]
    folder: Path

    def command(
        self,
        command: Callable[Concatenate[Store, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Run a command whose arguments and result are JSON. It is refused if the experiment's Python is gone."""
        result: _Result = self._run([self.python], command, args, kwargs)
        return result

    def command_on_its_files(
        self,
        command: Callable[Concatenate[Store, _Arguments], _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Run a command that trains nothing, so that the caller's Python can stand in for one that is gone."""
        result: _Result = self._run([self.python, sys.executable], command, args, kwargs)
        return result

    def _run(self, pythons: list[str], command: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        request = json.dumps([f"{command.__module__}:{command.__name__}", args, kwargs])
        for python in pythons:
            lines, complaint = self._ask(python, request)
            if _BEGUN in lines:
                return _result_of(lines[lines.index(_BEGUN) + 1 :], complaint)
        raise InputError(
            f"Experiment {self.experiment_id} ran on {self.python}, which cannot run this release: {complaint}. "
            "Do this with the `harness` command, which gives the experiment that command's Python."
        )

    def _ask(self, python: str, request: str) -> tuple[list[str], str]:
        """Return the process's output, and the last line of its errors."""
        options: dict[str, Any] = {"env": self.variables, "cwd": self.folder, "text": True, "errors": "replace"}
        options["start_new_session"] = True  # A Ctrl-C for the caller must not cut the action short.
        try:  # The request may hold secrets, so it is no argument, which other users could see.
            done = subprocess.run([python, "-Pm", __name__], input=request, capture_output=True, check=False, **options)
        except OSError as error:
            return [], cause_of(error)
        return done.stdout.splitlines(), done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"


def _result_of(lines: list[str], complaint: str) -> Any:
    if not lines:
        raise HarnessError(f"The action's process ended without an answer: {complaint}")
    error, result = json.loads(lines[0])
    if error is not None:
        raise _ERRORS[error](result)
    return result


def of_experiment(store: Store, experiment_id: int) -> OwnEnvironment:
    experiment = store.experiment(experiment_id)
    launch, folder = experiment.launch, Path(experiment.code_path)
    variables = _as_at_a_login(launch) | launch.set_aside | launch.environment | {"HARNESS_HOME": str(store.home.root)}
    return OwnEnvironment(experiment_id, launch.python, variables, folder if os.access(folder, os.X_OK) else Path("/"))


def of_trial(store: Store, trial_id: int) -> OwnEnvironment:
    return of_experiment(store, store.trial(trial_id).experiment_id)


def of_checkpoint(store: Store, uuid: str) -> OwnEnvironment:
    return of_trial(store, kept_checkpoint(store, uuid).trial_id)


def _as_at_a_login(launch: Launch) -> dict[str, str]:
    """Return the variables that any login sets, for an experiment that has ended and forgotten its shell's."""
    if launch.has_shell_variables:
        return {}
    variables = {"PATH": f"{Path(launch.python).parent}:/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    try:
        user = pwd.getpwuid(os.getuid())
    except KeyError:  # A container may run as a user that it has no name for.
        return variables
    return variables | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell}


def _serve_one_request() -> None:
    name, args, kwargs = json.load(sys.stdin)
    command = pkgutil.resolve_name(name)
    sys.argv = ["harness", "ui"]  # A fork's provenance names the command that made it.
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # What a library prints must not pass for the answer.
        print(f"\n{_BEGUN}", file=answers)
        answer: tuple[str | None, Any]
        try:
            answer = None, connection.command(command, *args, **kwargs)
        except EXPECTED as error:
            kind = next((kind for kind in _ERRORS.values() if isinstance(error, kind)), HarnessError)
            answer = kind.__name__, message_of(error)
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    _serve_one_request()
