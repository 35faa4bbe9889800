"""Classifies scikit-learn's handwritten digits in a plain PyTorch loop. The five numbered lines are the harness's."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import harness  # 1

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--epochs", type=int, default=27)
options = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
everything = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target))
training, held_out = random_split(everything, [0.8, 0.2])
loader = DataLoader(training, 32, shuffle=True)
held_out_images, held_out_labels = everything[held_out.indices]

model = nn.Sequential(nn.Linear(64, options.width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(options.width, 10))
optimizer = torch.optim.AdamW(model.parameters(), options.lr)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
loop = harness.Loop(model, optimizer, scheduler)  # 2

best_accuracy = 0.0
for _ in loop.epochs(options.epochs):  # 3
    model.train()
    total_loss = 0.0
    for images, labels in loop.batches(loader):  # 4
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images + 0.1 * torch.randn_like(images)), labels)
        loss.backward()
        optimizer.step()
        total_loss += loss.item()
    scheduler.step()

    model.eval()
    with torch.no_grad():
        logits = model(held_out_images)
    val_loss, accuracy = F.cross_entropy(logits, held_out_labels), (logits.argmax(1) == held_out_labels).float().mean()
    best_accuracy = max(best_accuracy, accuracy.item())
    harness.report(train_loss=total_loss / len(loader), val_loss=val_loss, accuracy=accuracy)  # 5

print(f"The best accuracy was {best_accuracy:.1%}.")
torch.save(model.state_dict(), "final.pt")
