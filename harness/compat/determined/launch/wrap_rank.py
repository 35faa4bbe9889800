"""`python -m determined.launch.wrap_rank RANK [--] COMMAND...` tags each line of the command's output with its rank.

RANK is a number, or the names of variables that may hold it, with commas between.
"""

import os
import subprocess
import sys

from harness.protocol.log_lines import tagged
from harness.protocol.supervision.signals import pausing_on_signals


def main(arguments: list[str]) -> int | str:
    words = [word for word in arguments if word != "--no-redirect-stdio"]
    given = (os.environ.get(name, name) for name in words[0].split(",")) if words else ()
    rank, command = next(filter(str.isdecimal, given), None), words[1:]
    command = command[1:] if command[:1] == ["--"] else command
    if rank is None or not command:
        return "wrap_rank takes a rank, or the name of a variable that holds it, and then a command."
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    with pausing_on_signals(process.send_signal):
        for line in process.stdout or ():
            sys.stdout.write(tagged(int(rank), line.removesuffix("\n") + "\n"))
            sys.stdout.flush()
        code = process.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
