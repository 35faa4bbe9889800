"""The tensors that make up most of a trial's state, found without calling any `state_dict` of the trial's own."""

from collections.abc import Iterable, Iterator

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.state.names import by_bare_name
from trial_api._run import Run


def _held(tensors: Iterable[object]) -> Iterator[torch.Tensor]:
    """What this rank has of them, where it can be looked at for free."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            local = shards.local_part(tensor)[0]
            is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and not (local.is_quantized or local.is_nested)
            if is_plain and local.device.type in ("cpu", "cuda") and local.layout is torch.strided:
                yield local


def weights(run: Run) -> dict[str, torch.Tensor]:
    """Under the names that a checkpoint gives them."""
    modules = {f"models/{index}": model for index, model in enumerate(run.models)}
    own = f"ranks/{run.backend.distributed.rank}/objects"
    modules |= {f"{own}/{name}": thing for name, thing in run.objects.items() if isinstance(thing, torch.nn.Module)}
    return {
        f"{part}/{name}": local
        for part, module in modules.items()
        for name, tensor in by_bare_name(module, [*module.named_parameters(), *module.named_buffers()]).items()
        for local in _held([tensor])
    }


def stepped(optimizers: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    """Their parameters and state."""
    found: list[object] = []
    for optimizer in optimizers:
        found += [parameter for group in optimizer.param_groups for parameter in group["params"]]
        slots = getattr(optimizer, "state", {}).values()
        found += [value for each in slots if isinstance(each, dict) for value in each.values()]
    return list(_held(found))


def bytes_to_save(run: Run) -> int:
    """About this rank's share."""
    size = sum(
        {tensor.data_ptr(): tensor.nbytes for tensor in (*weights(run).values(), *stepped(run.optimizers))}.values()
    )
    is_sharded = any(shards.is_sharded(parameter) for model in run.models for parameter in model.parameters())
    return size if is_sharded else size // run.backend.distributed.size
