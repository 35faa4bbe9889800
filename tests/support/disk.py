"""A small disk of a test's own, which can be filled, made read-only or hidden. Mounting it needs root."""

import contextlib
import subprocess

from tests.support.lab import wait_for


class Disk:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path], check=True)

    def _remount(self, mode):
        command = ["mount", "-o", f"remount,{mode}", self.path]
        wait_for(lambda: not subprocess.run(command, capture_output=True).returncode)  # A file may be open.

    @contextlib.contextmanager
    def out(self, kind):
        with contextlib.ExitStack() as stack:
            if kind == "full":
                stack.callback((self.path / "filler").unlink)
                with contextlib.suppress(OSError):
                    (self.path / "filler").write_bytes(bytes(32 << 20))
            elif kind == "read-only":
                self._remount("ro")
                stack.callback(self._remount, "rw")
            else:
                subprocess.run(["mount", "-t", "tmpfs", "tmpfs", self.path], check=True)
                stack.callback(self.close)
            yield

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
