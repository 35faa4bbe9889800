"""Runs scripts in forks of one Python that has imported the trainers' libraries, which takes each process many seconds.

As a program it is either that server, or the stand-in for `python` that a test's entrypoint calls.
"""

import json
import os
import socket
import sys
from pathlib import Path

PRELOADED = [
    *("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft", "lightning", "torch._inductor.config"),
    *("harness.integrations.trainers.transformers.training", "harness.integrations.trainers.lightning.fitting"),
    *("harness.integrations.loop.loop", "tensorboard.summary.writer.event_file_writer", "torch.utils.tensorboard"),
]


def ask(address, words):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        request = json.dumps({"words": words, "folder": str(Path.cwd()), "variables": dict(os.environ)})
        socket.send_fds(server, [b"."], [1, 2])
        server.sendall(f"{request}\n".encode())
        code = int(server.makefile().readline())
    return 128 - code if code < 0 else code


def serve(address):
    """Return in each fork that is to run a script, with its words."""
    import gc
    import importlib
    import signal

    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        client = listener.accept()[0]
        if os.fork():
            client.close()
            continue
        listener.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        streams = socket.recv_fds(client, 1, 2)[1]
        request = json.loads(client.makefile().readline())
        if script := os.fork():
            watch(script, client)
        client.close()
        os.setsid()
        for number, stream in enumerate(streams, start=1):
            os.dup2(stream, number)
        os.chdir(request["folder"])
        os.environ.clear()
        os.environ.update(request["variables"])
        return request["words"]


def watch(script, client):
    """Tell the client of the script's end, or end the script with the client. Either way, end its workers too."""
    import select
    import signal

    try:
        while not select.select([client], [], [], 0.02)[0]:
            if ended := os.waitid(os.P_PID, script, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                client.sendall(b"%d\n" % (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status))
                break
    finally:
        os.killpg(script, signal.SIGKILL)
        os._exit(0)


def interrupt_as_planned():
    """`INTERRUPTIONS=SIGTERM@3,SIGKILL@5` signals the first attempt in its third optimizer step, and so on."""
    import itertools
    import signal

    from torch.optim.optimizer import register_optimizer_step_post_hook

    plan, attempt = os.environ.get("INTERRUPTIONS", "").split(","), int(os.environ["HARNESS_ATTEMPT"].split("-")[-1])
    name, _, step = "".join(plan[attempt - 1 : attempt]).partition("@")
    steps = itertools.count(1)

    def after_a_step(optimizer, *_):
        if type(optimizer).__module__.startswith("torch.") and next(steps) == int(step):
            os.kill(os.getpid(), signal.Signals[name])

    if name:
        register_optimizer_step_post_hook(after_a_step)


def run(words):
    import random
    import runpy

    import numpy as np
    import torch

    from harness.integrations import imports

    for seed in (random.seed, np.random.seed, torch.seed):  # as a new process would have them
        seed()
    sys.argv, sys.orig_argv, sys.path[0] = words, ["python", *words], str(Path.cwd())
    sys.path.insert(1, os.environ["PYTHONPATH"].partition(os.pathsep)[0])
    interrupt_as_planned()
    if os.environ["HARNESS_ATTACH"]:
        imports.watch(is_a_launcher=False)
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        run(serve(sys.argv[2]))
    else:
        sys.exit(ask(sys.argv[1], sys.argv[2:]))
