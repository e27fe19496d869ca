"""One step of a model's tables and its dense part together, which loss scaling needs.

A `GradScaler` decides for each optimizer alone whether to skip. That is enough under DDP, where
all ranks have the same gradients. Those of rows differ, so here the trainers agree first.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from oarlock._embedding import Step, require_layers
from oarlock.torch._embedding import Layer, has_group, job_size


def step(
    model: nn.Module,
    *optimizers: Optimizer,
    scaler: GradScaler | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> bool:
    """Pushes the gradients of all embedding layers in `model`, then steps the optimizers.

    With a `scaler`, this takes the place of `scaler.step(optimizer)`. An overflow in any gradient
    on any rank of `group` makes all skip the whole step and return False, and the next
    `scaler.update()` lowers the scale.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"step takes the model first, not a {type(model).__name__}")
    if any(isinstance(it, GradScaler) for it in optimizers):
        raise TypeError("pass the scaler by name: step(model, optimizer, scaler=scaler)")
    layers = require_layers([it._rows for it in model.modules() if isinstance(it, Layer)], model)
    if scaler is None or not scaler.is_enabled():
        Step(layers, job_size()).push()
        for optimizer in optimizers:
            optimizer.step()
        return True

    dense_overflow = _unscale(scaler, optimizers)
    tables = Step(layers, job_size(), scaler.get_scale())
    overflow = torch.tensor(float(dense_overflow or not tables.is_finite()))
    if has_group():
        if "cpu" not in dist.get_backend_config(group):
            overflow = overflow.to(torch.accelerator.current_accelerator())
        dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
    # `update` looks at every such record, as if the model were one more optimizer.
    scaler._per_optimizer_states[id(model)]["found_inf_per_device"] = {overflow.device: overflow}
    if overflow.item():
        tables.skip(dist.get_world_size(group) if has_group() else 1)
        return False
    tables.push()
    for optimizer in optimizers:
        scaler.step(optimizer)
    return True


def _unscale(scaler: GradScaler, optimizers: Sequence[Optimizer]) -> bool:
    """Unscales what the caller has not, as it does to clip. Says whether anything overflowed."""
    overflow = False
    for optimizer in optimizers:
        state = scaler._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError(
                "the scaler has stepped this optimizer since its last update(): call "
                "oarlock.torch.step in place of scaler.step, and scaler.update() after it"
            )
        if state["stage"] is OptState.READY:
            scaler.unscale_(optimizer)
        overflow |= any(found.item() for found in state["found_inf_per_device"].values())
    return overflow
