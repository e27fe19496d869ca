"""A step that the program asks for, of a model's tables and its dense part together.

A `GradScaler` decides for each optimizer alone whether to skip. Here it is one decision, which
ranks that may have different gradients agree on first.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from oarlock._layers.rows import State
from oarlock._layers.step import Entry, Step, refuse_scaled, require_layers
from oarlock.paddle import _private
from oarlock.paddle._layers import rates
from oarlock.paddle._layers.clipping import clipped
from oarlock.paddle._layers.stand_in import PaddleRows, layers_among


def step(model: paddle.nn.Layer, *optimizers: Any, scaler: Any = None, group: Any = None) -> bool:
    """Pushes the gradients of all embedding layers in `model`, then steps the optimizers.

    Only a layer that no optimizer holds needs this. With a `scaler`, it takes the place of
    `scaler.step(optimizer)`. An overflow in any gradient on any rank of `group` makes all skip the
    whole step and return False, and the next `scaler.update()` lowers the scale.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"step takes the model first, not a {type(model).__name__}")
    if any(isinstance(it, paddle.amp.GradScaler) for it in optimizers):
        raise TypeError("pass the scaler by name: step(model, optimizer, scaler=scaler)")
    layers = require_layers(layers_among(model.parameters()), model)
    if scaler is None:
        refuse_scaled(layers)
    elif not hasattr(scaler, "is_enable"):
        raise TypeError(f"scaler must be a paddle.amp.GradScaler, not a {type(scaler).__name__}")
    elif not scaler.is_enable():
        scaler = None
    overflows = [_private.unscale(scaler, it) for it in optimizers if scaler is not None]
    was_skipped = any(it.state is State.SKIPPED_BY_OPTIMIZER for it in layers)
    learning = [it for it in layers if it.learns]
    inner = [it for it in map(_private.innermost, optimizers) if it is not None]
    with contextlib.ExitStack() as clipping:
        try:
            for optimizer in inner:
                clipping.enter_context(clipped(optimizer))
            entries = _entries(learning, optimizers, inner, scaler)
            tables = Step(entries, dist.get_world_size(), by_program=True)
            if scaler is None:
                is_pushed = True
                tables.push()
            else:
                is_pushed = _push_unless_overflowed(tables, any(overflows), group)
                _private.set_overflow(scaler, model, not is_pushed)
        finally:
            for layer in layers:
                layer.end_program_step()
        for optimizer in optimizers:
            optimizer.step() if scaler is None else scaler.step(optimizer)
    return is_pushed and not was_skipped


def _entries(
    layers: list[PaddleRows], given: Sequence[Any], inner: Sequence[Any], scaler: Any
) -> list[Entry]:
    """A layer in an optimizer has its schedule, and may have been unscaled with it."""
    scale, unscaled = 1.0, set[PaddleRows]()
    if scaler is not None:
        scale = scaler.state_dict()["scale"].item()
        known = {*given, *(it for layer in layers for it in layer.optimizers)}
        for optimizer in known:
            if _private.has_unscaled(scaler, optimizer):
                unscaled.update(layers_among(_private.parameters_of(optimizer)))
        in_doubt = [it for it in layers if it.optimizers and it.gradient and not it.is_stepped]
        if not unscaled.issuperset(in_doubt) and _private.has_unscaled_another(scaler, known):
            raise RuntimeError(
                "the scaler may have unscaled this layer's gradient through a wrapper of its "
                "optimizer: call scaler.step first, or pass that wrapper to oarlock.paddle.step"
            )
    return [
        Entry(it, rates.newest_factor(it, inner), 1.0 if it in unscaled else scale) for it in layers
    ]


def _push_unless_overflowed(tables: Step, dense_overflow: bool, group: Any) -> bool:
    overflow = dense_overflow or not tables.is_finite
    voters = dist.get_world_size(group) if dist.is_initialized() else 1
    if voters > 1 and not tables.is_agreed:
        votes = paddle.to_tensor([int(overflow)])
        dist.all_reduce(votes, group=group)
        overflow = bool(votes.item())
    if overflow:
        tables.skip(voters)
    else:
        tables.push()
    return not overflow
