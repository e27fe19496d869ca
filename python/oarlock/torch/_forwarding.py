"""Calls that PyTorch does not pass on to a backend written in Python.

They are taken over on PyTorch's own classes. For any other backend they go where they did.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from oarlock.torch._backend import backend_of
from oarlock.torch._work import work_behind

# PyTorch's name for a member of a Work, and ours.
_ALWAYS_MISSING = {
    "is_success": "is_success",
    "exception": "exception",
    "get_future_result": "outcome",
    "timeout": "time_allowed",
}
_MISSING_BEFORE_2_16 = {
    "is_completed": "is_completed",
    "result": "result",
    "source_rank": "source_rank",
    "_source_rank": "source_rank",
}
# The type of every wrapper around a Work written in Python. Gloo's and NCCL's have real ones.
_UNKNOWN_OP_TYPE = 100


@functools.cache
def forward_missing_calls() -> None:
    members = _ALWAYS_MISSING
    if torch.__version__.startswith(("2.14.", "2.15.")):
        members = members | _MISSING_BEFORE_2_16
        _forward_gather_single()
        _spare_ranks_outside_a_split()
    for theirs, ours in members.items():
        setattr(dist.Work, theirs, _Forwarded(vars(dist.Work)[theirs], ours))


class _Forwarded:
    """A method or a property of `dist.Work`."""

    def __init__(self, original: Any, name: str) -> None:
        self._original = original
        self._name = name

    def __get__(self, handle: Any, owner: type | None = None) -> Any:
        is_wrapper = type(handle) is dist.Work and _op_type(handle) == _UNKNOWN_OP_TYPE
        if is_wrapper and (work := work_behind(handle)):
            return getattr(work, self._name)
        return self._original.__get__(handle, owner)


def _op_type(handle: Any) -> int:
    return int(handle._get_op_type())


def _forward_gather_single() -> None:
    original: Any = dist.ProcessGroup.gather_single

    def gather_single(group: dist.ProcessGroup, *args: Any, **keywords: Any) -> Any:
        backend = backend_of(group)
        if backend is not None and len(args) == 3 and args[1].is_cpu:
            return backend.gather_single(*args)
        return original(group, *args, **keywords)

    dist.ProcessGroup.gather_single = gather_single  # type: ignore[assignment, method-assign]


def _spare_ranks_outside_a_split() -> None:
    """PyTorch crashes on the None that their backend must return, so it is not asked."""
    original: Any = dist.ProcessGroup.split_group

    def split_group(group: dist.ProcessGroup, ranks: list[int], *args: Any, **keywords: Any) -> Any:
        if backend_of(group) is not None and group.rank() not in ranks:
            devices = keywords.get("device_types") or group._device_types
            keywords["device_types"] = [device for device in devices if device.type != "cpu"]
            if not keywords["device_types"]:
                return None
        return original(group, ranks, *args, **keywords)

    dist.ProcessGroup.split_group = split_group  # type: ignore[assignment, method-assign]
