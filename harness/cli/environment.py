"""`harness python` and `harness install`, which concern the Python environment and need no home."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import click

from harness.determined_path import with_determined
from harness.errors import HarnessError

# Horovod's last release has no wheel, and asks for a C++ standard that is too old for torch's headers.
_RELEASE = "0.28.1"
_SETS_THE_STANDARD = ("CMakeLists.txt", "horovod/torch/CMakeLists.txt")
_OLD_STANDARD = "set(CMAKE_CXX_STANDARD 14)"
# Debugging symbols would make the build much slower.
_NEW_STANDARD = "set(CMAKE_CXX_STANDARD 17)\nadd_compile_options($<$<COMPILE_LANGUAGE:CXX>:-g0>)"
_BUILD_SETTINGS = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # Without this, CMake 4 refuses Horovod's copy of gloo.
    "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
}


@click.command(
    add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.argument("arguments", metavar="SCRIPT...", nargs=-1, type=click.UNPROCESSED)
def python(arguments: tuple[str, ...]) -> None:
    """Run this Python with the `determined` names, outside any trial."""
    os.execve(sys.executable, [sys.executable, *arguments], with_determined(os.environ))


@click.command()
@click.argument("library", type=click.Choice(["horovod"]))
def install(library: str) -> None:
    """Build a library for the torch in this Python environment, and install it there.

    Horovod's own build variables, such as HOROVOD_GPU_OPERATIONS=NCCL, are passed on.
    """
    tools = {"cmake": "HOROVOD_CMAKE", "c++": "CXX", "make": "MAKE"}
    if missing := [tool for tool, variable in tools.items() if not shutil.which(os.environ.get(variable, tool))]:
        raise HarnessError(
            f"Building Horovod needs {' and '.join(missing)}. On Debian or Ubuntu: apt-get install cmake g++ make"
        )
    click.echo(f"Building Horovod {_RELEASE}, which takes some minutes.")
    _pip("install", "setuptools", "wheel", "packaging")
    with tempfile.TemporaryDirectory(prefix="horovod-") as folder:
        _pip("download", "--no-deps", "--no-build-isolation", "--dest", folder, f"{library}=={_RELEASE}")
        source = Path(folder, f"{library}-{_RELEASE}")
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # The filter exists from Python 3.11.4.
            archive.extractall(folder)
        for file in map(source.joinpath, _SETS_THE_STANDARD):
            file.write_text(file.read_text().replace(_OLD_STANDARD, _NEW_STANDARD))
        _pip("install", "--no-build-isolation", str(source))
    click.echo("Installed. Run this again whenever torch changes.")


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    if subprocess.run(command, env=_BUILD_SETTINGS | dict(os.environ), check=False).returncode:
        raise HarnessError(f"Horovod is not installed, since `pip {arguments[0]}` failed. Its output above says why.")
