"""The tiny model as a script: `python tiny_script.py EPOCHS [--killed]`."""

import sys

import torch
from programs import bare, tiny

import harness

epochs, plain = int(sys.argv[1]), bare.BareLoop()
if "--killed" in sys.argv:
    loop = harness.Loop(plain.model, plain.optimizer)
    for _ in loop.epochs(epochs):
        for batch in loop.batches(plain.loader):
            tiny.Kills.before_a_batch()
            torch.autograd.backward(plain.loss_of(batch))
            plain.optimizer.step()
            plain.optimizer.zero_grad()
else:
    harness.report({"loss": plain.train(epochs)})
