"""Makes an optimizer push the gradients of the layers that it holds, and a scaler skip them."""

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from oarlock._layers.rows import note_unscaling
from oarlock._layers.step import Entry, Step, base_after_change, lr_factor, note_missed_step
from oarlock.torch._layers.group import job_size
from oarlock.torch._layers.patching import follow, uncompiled
from oarlock.torch._layers.stand_in import StandIn

Group = dict[str, Any]

# A param group's rate when it was made. `initial_lr` won't do: some schedulers don't set it, and
# OneCycleLR sets it to a part of its own peak.
_BASE_LR = "oarlock_base_lr"

# A key that no handle of PyTorch's has.
_LAST_HOOK = -1

# Those that hold a layer.
holders: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# DeepSpeed's, which copy all gradients into flat buffers.
_engines: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def install() -> None:
    register_optimizer_step_pre_hook(_before_any_hook)
    register_optimizer_step_post_hook(_after_step)
    follow(Optimizer, "add_param_group", held_by)
    follow(GradScaler, "unscale_", _after_unscaling)
    follow(GradScaler, "_check_inf_per_device", _after_unscaling)
    scaler_step = GradScaler.step

    @functools.wraps(scaler_step)
    def step_or_skip(scaler: GradScaler, optimizer: Optimizer, *args: Any, **keywords: Any) -> Any:
        added = {"grad_scale", "found_inf"} - set(vars(optimizer))
        try:
            result = scaler_step(scaler, optimizer, *args, **keywords)
        finally:
            # If a push raises, the scaler leaves these on a fused optimizer, and would scale twice.
            for name in added:
                vars(optimizer).pop(name, None)
        if scaler.is_enabled() and optimizer in holders and has_overflowed(scaler, optimizer):
            Step(held_by(optimizer), job_size()).skip()
        return result

    GradScaler.step = step_or_skip  # type: ignore[method-assign, assignment]


def held_by(optimizer: Optimizer) -> list[Entry]:
    """The optimizer's layers. They and it are noted, so that each can be found from the other."""
    entries = []
    for group in optimizer.param_groups:
        if not (stand_ins := list(_stand_ins(group))):
            continue
        lr, base_lr = _rates(group)
        for rows in (it.rows for it in stand_ins):
            if rows and not rows.is_managed:
                rows.optimizers[optimizer] = None
                sign = -1.0 if group.get("maximize") else 1.0
                entries.append(Entry(rows, lr_factor(rows, lr, base_lr), sign))
    if entries and optimizer not in holders:
        holders.add(optimizer)
        watch_deepspeed()
        Optimizer.register_load_state_dict_pre_hook(optimizer, _complete_state)
    return entries


def _rates(group: Group) -> tuple[float, float]:
    """Its rate now, and the one at which a table has its declared rate."""
    lr = 1.0 if group.get("lr") is None else float(group["lr"])  # Adafactor may have none.
    base_lr = group.setdefault(_BASE_LR, float(group.get("initial_lr", lr)))
    if "initial_lr" not in group:  # No scheduler has set it.
        group[_BASE_LR] = base_after_change(base_lr, lr)
    return lr, group[_BASE_LR]


def has_overflowed(scaler: GradScaler, optimizer: Optimizer) -> bool:
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return any(it.item() for it in found.values())


def _stand_ins(group: Group) -> Iterator[StandIn]:
    return (it for it in group["params"] if type(it) is StandIn)


@uncompiled
def _before_any_hook(optimizer: Optimizer, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The program's own hooks may clip, and so may its subclass, so the push comes after them."""
    if optimizer in holders and _pushes_in_base_class(cast(Any, type(optimizer))):
        return None
    hooks: Any = optimizer._optimizer_step_pre_hooks
    if not hooks:
        return _before_step(optimizer, args, keywords)
    hooks[_LAST_HOOK] = _before_step
    hooks.move_to_end(_LAST_HOOK)
    return None


@functools.cache
def _pushes_in_base_class(kind: Any) -> bool:
    """Arranges that if the class's `step` calls that of one of PyTorch's optimizers."""
    *subclasses, base = (it for it in kind.__mro__ if "step" in vars(it) and it is not Optimizer)
    steps = [inspect.unwrap(vars(it)["step"]) for it in subclasses]
    if not base.__module__.startswith("torch.optim.") or not any(map(_calls_super, steps)):
        return False
    base_step = vars(base)["step"]

    @functools.wraps(base_step)
    def push_and_step(*args: Any, **keywords: Any) -> Any:
        if type(optimizer := args[0]) is kind:
            args, keywords = _before_step(cast(Optimizer, optimizer), args, keywords)
        return base_step(*args, **keywords)

    base.step = push_and_step
    return True


def _calls_super(step: Any) -> bool:
    return {"super", "step"} <= set(step.__code__.co_names)


@uncompiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if closure := keywords.get("closure"):
        return args, {**keywords, "closure": _pushing(closure, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _pushing(args[1], optimizer), *args[2:]), keywords
    _push(optimizer)
    return args, keywords


def _pushing(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    """The backward pass is in the closure. Of several evaluations, the tables take the first."""
    evaluations = itertools.count()

    def evaluate() -> Any:
        loss = closure()
        if next(evaluations) == 0:
            _push(optimizer)
        else:
            _hide(held_by(optimizer), optimizer)
        return loss

    return evaluate


@uncompiled
def _push(optimizer: Optimizer) -> None:
    held = held_by(optimizer)
    note_missed_step(it.layer for it in held)
    # An optimizer that wraps this one has pushed the others.
    entries = [it for it in held if it.layer.hidden_from is None]
    if not entries:
        return
    # A scaler leaves skipping and unscaling to a fused optimizer.
    if not getattr(optimizer, "found_inf", False):
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            # A step that is repeated after a failure has been unscaled before.
            for entry in (it for it in entries if it.layer.was_sent is None):
                if (gradient := entry.layer.stand_in.grad) is not None:  # type: ignore[attr-defined]
                    gradient.div_(scale.to(gradient.device))
        Step(entries, job_size()).push()
    _hide(entries, optimizer)


def _hide(entries: list[Entry], optimizer: Optimizer) -> None:
    for entry in entries:
        if entry.layer.hidden_from is None:
            entry.layer.hidden_from = optimizer
    # A compiled step checks in C++ which parameters have no gradient.
    for group in optimizer.param_groups:
        for stand_in in _stand_ins(group):
            stand_in.clear_zeros()


@uncompiled
def _after_step(optimizer: Optimizer, _args: object, _keywords: object) -> None:
    if optimizer not in holders:
        return
    for group in optimizer.param_groups:
        for stand_in in _stand_ins(group):
            if (rows := stand_in.rows) and rows.hidden_from is optimizer:
                rows.hidden_from = None
            # A distributed checkpoint refuses a parameter that has no state.
            optimizer.state.setdefault(stand_in, {})


def _after_unscaling(scaler: GradScaler) -> None:
    if scaler.is_enabled():
        note_unscaling()


def _complete_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Adds the stand-ins to a state that was saved when layers had no parameter."""
    saved_groups = [dict(it) for it in state["param_groups"]]
    used = [it for saved in saved_groups for it in saved["params"] if isinstance(it, int)]
    unused = itertools.count(max(used, default=-1) + 1)
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
        if _BASE_LR not in group or _BASE_LR in saved:
            continue
        saved[_BASE_LR] = group[_BASE_LR]
        is_stand_in = [type(it) is StandIn for it in group["params"]]
        if len(saved["params"]) == is_stand_in.count(False):
            others = iter(saved["params"])
            saved["params"] = [next(unused if it else others) for it in is_stand_in]
            saved.pop("param_names", None)
    return {**state, "param_groups": saved_groups}


def watch_deepspeed() -> None:
    """Keeps the rows' gradients out of its flat buffers, if the program has imported it."""
    if module := sys.modules.get("deepspeed.runtime.engine"):
        _follow_engines(module.DeepSpeedEngine)


@functools.cache
def _follow_engines(engine_class: Any) -> None:
    follow(engine_class, "forward", _mark_layers)


def _mark_layers(engine: nn.Module) -> None:
    if engine not in _engines:
        _engines.add(engine)
        for parameter in engine.parameters():
            if isinstance(parameter, StandIn) and (rows := parameter.rows):
                rows.is_managed = True
                rows.optimizers.clear()
