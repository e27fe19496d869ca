"""A step that the program asks for, of a model's tables and its dense part together.

A `GradScaler` decides for each optimizer alone whether to skip. Here it is one decision, which
ranks that may have different gradients agree on first.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from oarlock._layers.rows import LayerBase, Rows, State
from oarlock._layers.step import Entry, Step, refuse_scaled, require_layers
from oarlock.torch._layers.group import device_of, has_group, job_size
from oarlock.torch._layers.optimizers import has_overflowed, held_by


def step(
    model: nn.Module,
    *optimizers: Optimizer,
    scaler: GradScaler | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> bool:
    """Pushes the gradients of all embedding layers in `model`, then steps the optimizers.

    Only a layer that no optimizer holds needs this. With a `scaler`, it takes the place of
    `scaler.step(optimizer)`. An overflow in any gradient on any rank of `group` makes all skip the
    whole step and return False, and the next `scaler.update()` lowers the scale.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"step takes the model first, not a {type(model).__name__}")
    if any(isinstance(it, GradScaler) for it in optimizers):
        raise TypeError("pass the scaler by name: step(model, optimizer, scaler=scaler)")
    layers = require_layers(layers_in(model), model)
    if not isinstance(scaler, GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
    if scaler is None:
        refuse_scaled(layers)
    elif not scaler.is_enabled():
        scaler = None
    dense_overflow = scaler is not None and _unscale(scaler, optimizers)
    was_skipped = any(it.state is State.SKIPPED_BY_OPTIMIZER for it in layers)
    try:
        tables = Step(_entries(layers, optimizers, scaler), job_size(), by_program=True)
        if scaler is not None:
            voters = dist.get_world_size(group) if has_group() else 1
            overflow = torch.tensor(dense_overflow or not tables.is_finite, dtype=torch.float32)
            if voters > 1 and not tables.is_agreed:
                overflow = overflow.to(device_of(group))
                dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
            # `update` looks at every such record, as if the model were one more optimizer.
            record = scaler._per_optimizer_states[id(model)]
            record["found_inf_per_device"] = {overflow.device: overflow}
            if overflow.item():
                tables.skip(voters)
                return False
        tables.push()
    finally:
        for layer in layers:
            layer.end_program_step()
    for optimizer in optimizers:
        optimizer.step() if scaler is None else scaler.step(optimizer)
    return not was_skipped


def layers_in(model: nn.Module) -> list[Rows]:
    return [it._rows for it in model.modules() if isinstance(it, LayerBase)]


def _entries(
    layers: list[Rows], optimizers: Sequence[Optimizer], scaler: GradScaler | None
) -> list[Entry]:
    """A layer in an optimizer has its group's schedule, and may have been unscaled with it."""
    scale = 1.0 if scaler is None else scaler.get_scale()
    entries = {layer: Entry(layer, loss_scale=scale) for layer in layers}
    holders = dict.fromkeys(it for layer in layers for it in layer.optimizers)
    for optimizer in sorted(holders, key=lambda it: it in optimizers):  # The last one counts.
        is_unscaled = scaler is not None and _stage(scaler, optimizer) is not OptState.READY
        for held in held_by(optimizer):
            if entry := entries.get(held.layer):
                entry.lr_factor = held.lr_factor
                entry.loss_scale = held.loss_scale * (1.0 if is_unscaled else scale)
    return list(entries.values())


def _stage(scaler: GradScaler, optimizer: Optimizer) -> OptState:
    states = scaler._per_optimizer_states
    return states[id(optimizer)]["stage"] if id(optimizer) in states else OptState.READY


def _unscale(scaler: GradScaler, optimizers: Sequence[Optimizer]) -> bool:
    """Unscales what the caller has not, as it does to clip. Says whether anything overflowed."""
    for optimizer in optimizers:
        if _stage(scaler, optimizer) is OptState.STEPPED:
            raise RuntimeError(
                "the scaler has stepped this optimizer since its last update(): call "
                "oarlock.torch.step in place of scaler.step, and scaler.update() after it"
            )
        if _stage(scaler, optimizer) is OptState.READY:
            scaler.unscale_(optimizer)
    return any(has_overflowed(scaler, optimizer) for optimizer in optimizers)
