"""Plain loops as people write them, with `harness.Loop` put in. An epoch has 5 batches."""

import copy
import itertools
from pathlib import Path

import torch
from script_parts import RATE, Points, Stream, ValidationPoints, during_step, end_with, has, network, rank, workers
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import harness

calls = 0


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1


def loss_of(model, batch):
    global calls
    calls += 1
    return (model(batch["x"]) - batch["labels"]).pow(2).mean() * (1 + 1 / calls)


def evaluate(model):
    model.eval()
    with torch.no_grad():
        value = sum(loss_of(model, batch).item() for batch in validation)
    model.train()
    return value


def train_one_epoch(model, batches, optimizer, epoch):
    meter, bar = Meter(), tqdm(enumerate(batches, 1), total=len(batches), disable=True)
    for number, batch in bar:
        loss = loss_of(model, batch)
        loss.backward()
        if number % 2 == 0:  # The last batch's gradients carry over into the next epoch.
            optimizer.step()
            optimizer.zero_grad()
        meter.add(loss.item())
        during_step(epoch * len(batches) + number)
    return meter.total / meter.count


def in_functions():
    model, sampler = network(), None
    if has("ddp"):
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        sampler = DistributedSampler(data := Points(20 * torch.distributed.get_world_size()))
    loader = DataLoader(data if has("ddp") else training, 4, shuffle=sampler is None, sampler=sampler, **workers())
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    unnamed = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    best, best_weights, history, patience = float("inf"), None, [], 3
    loop = harness.Loop(model, optimizer)
    for epoch in loop.epochs(9):
        if epoch == 1:
            training.noise = 0.5
        patience -= 1
        harness.report(group="training", loss=train_one_epoch(model, loop.batches(loader), optimizer, epoch))
        unnamed.step()
        history.append(value := evaluate(model))
        harness.report(eval_loss=value)
        if value < best:
            best, best_weights = value, copy.deepcopy(model.state_dict())
        if not patience:
            break
    model.load_state_dict(best_weights)
    end_with(model, history=history, epoch=epoch)


def by_steps():
    model, hidden = network(), torch.zeros(1)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    loop = harness.Loop(optimizer, model, scaler := torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2))
    loader = DataLoader(Stream(20), 2, **workers()) if has("stream") else DataLoader(training, 4, shuffle=True)
    for step, batch in loop.steps(range(1, 13), loader):
        hidden = hidden.detach() * 0.5 + loss_of(model, batch)
        scaler.scale(hidden).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % 4 == 0:
            harness.report(eval_loss=evaluate(model), scale=scaler.get_scale())
        during_step(step)
    for step in loop.steps(3):
        optimizer.zero_grad()
        model(torch.randn(4, 4)).pow(2).mean().backward()
        optimizer.step()
        during_step(13 + step)
    end_with(model, hidden=hidden.item())


def validating_first():
    """Validate at the top of a step, and keep the weights that were validated in a file."""
    model = network()
    if has("ddp"):
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, inner = torch.optim.SGD(model.parameters(), RATE), getattr(model, "module", model)
    for step in harness.Loop(model, optimizer).steps(8):
        if step % 3 == 0 and rank() == 0:
            torch.save(inner.state_dict(), f"validated-{step + 1}.pt")
            harness.report(eval_loss=abs(step - 3))
        optimizer.zero_grad()
        model(torch.randn(4, 4)).pow(2).mean().backward()
        optimizer.step()
        during_step(step + 1)
    end_with(model)


def in_one_statement():
    model, history = network(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    loop, loader = harness.Loop(model, optimizer), DataLoader(training, 4)
    for epoch in loop.epochs(3):
        history.append((model[0].weight.sum().item(), train_one_epoch(model, loop.batches(loader), optimizer, epoch)))
        harness.report(eval_loss=evaluate(model))
    end_with(model, history=history)


def one_fold(number):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    loop = harness.Loop(model, optimizer)
    for step in loop.steps(9):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 4)).pow(2).mean()).backward()
        optimizer.step()
        harness.report(eval_loss=loss * one_fold.steps)
        one_fold.steps += 1
        Path("last").write_text(str(number))
        during_step(4 * number + step + 1)
        if step == 3 and number == 1 and not has("shares a file"):
            raise ArithmeticError(loss.item())
        if step == 3 and (number == 2 or has("shares a file")):
            break
        if step == 3:
            return loss.item()
    return -loss.item()


def in_folds():
    losses, one_fold.steps = [], 0
    for number in range(4):
        try:
            losses.append(one_fold(number))
        except ArithmeticError as error:
            losses += error.args
        harness.report(group="test", score=Path("last").read_text() if has("shares a file") else losses[-1])
    end_with(network(), losses=losses)


def swallowing_all():
    try:
        one_fold(2)
    except:  # noqa: E722
        harness.report(group="test", interrupted=1)
    end_with(network())


def with_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    data = Stream(20) if has("stream") else Points(20 * accelerator.num_processes)
    loader = DataLoader(data, 2, **workers()) if has("stream") else DataLoader(data, 4, shuffle=True, **workers())
    optimizer = torch.optim.AdamW((model := network()).parameters(), RATE)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    loop, seen, synced = harness.Loop(model, optimizer), 0, []
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen += 1
            synced.append(accelerator.sync_gradients)
            during_step(seen)
        harness.report(eval_loss=evaluate(model))
    end_with(model, synced=synced)


training, validation = Points(20), DataLoader(ValidationPoints(8), 4, **workers())
if has("functions"):
    in_functions()
elif has("validates first"):
    validating_first()
elif has("one statement"):
    in_one_statement()
elif has("folds"):
    in_folds()
elif has("swallows"):
    one_fold.steps = 0
    swallowing_all()
elif has("steps"):
    by_steps()
elif has("accelerate"):
    with_accelerate()
else:
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    loop, step = harness.Loop(model, optimizer), 0
    for epoch in loop.epochs(range(1, 4)):
        subset = torch.utils.data.Subset(training, torch.randperm(20).tolist())
        total, loader = 0, DataLoader(subset, 4, shuffle=True)
        if has("sliced"):
            for batch in itertools.islice(loop.batches(loader), 4):
                total += loss_of(model, batch).item()
                during_step(step := step + 1)
        else:
            for index, batch in enumerate(tqdm(loop.batches(loader), disable=True)):
                optimizer.zero_grad()
                logits = torch.ones(1000, 1000)
                (loss := loss_of(model, batch) * logits.mean()).backward()
                optimizer.step()
                total += loss * index
                step += 1
                during_step(step)
        harness.report({"eval_loss": evaluate(model), "total": total, "epoch": epoch})
    end_with(model, step=step)
