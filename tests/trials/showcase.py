"""A trial with something for each of the dashboard's screens."""

import torch
from noisy import Noisy, rank


class Showcase(Noisy):
    def build_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=self.hparams.get("lr", 0.01))

    def step(self, batch, batch_idx):
        if batch_idx % 10 == 0:
            print(f"<img src=x onerror=alert(1)> from rank {rank()} at {batch_idx}")
        if batch_idx % 10 == 0 and self.plan.get("logs_media"):
            writer = self.context.get_tensorboard_writer()
            writer.add_image("samples", torch.full((3, 4, 4 + batch_idx), 0.5), batch_idx)
            writer.add_text("notes", f"<b>text</b> at {batch_idx}", batch_idx)
        odd = {7: 100.0, 21: float("nan")}.get(batch_idx, -1.0)
        return super().step(batch, batch_idx) | {"=<i>odd</i>": odd}
