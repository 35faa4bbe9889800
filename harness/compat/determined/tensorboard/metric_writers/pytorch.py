from typing import Any

from torch.utils.tensorboard.writer import SummaryWriter

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.ranks import RankInfo
from harness.store.home import Home


class TorchWriter:
    """Writes where `harness tensorboard` looks."""

    def __init__(self) -> None:
        attempt, rank = AttemptFolder.of_this_process(), RankInfo.from_environment().rank
        folder = AttemptSpec.read(attempt.spec).tensorboard if attempt else Home.open().standalone / "tensorboard"
        self.writer = SummaryWriter(str(folder / f"rank-{rank}" if rank else folder))

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        self.writer.add_scalar(name, value, step)

    def reset(self) -> None:
        self.writer.flush()
