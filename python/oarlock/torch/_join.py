"""How a new process group gets its communicator."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, _DistributedBackendOptions

import oarlock
from oarlock.torch._backend import Backend


def create_backend(group: _DistributedBackendOptions, options: Mapping[str, Any] | None) -> Backend:
    """Runs on the group's members only. `options` is the user's `pg_options`."""
    if not isinstance(options, Mapping | None):
        raise TypeError(
            "oarlock takes pg_options as a dict of oarlock.init's keywords, "
            f"not as {type(options).__name__}"
        )
    # PyTorch passes its default as if the user had chosen it, which would hide OARLOCK_TIMEOUT.
    chosen = group.timeout != dist.constants.default_pg_timeout
    timeout = group.timeout.total_seconds() if chosen else None

    world = _world_backend()
    if world is not None and not options:
        return world.subgroup(group.global_ranks_in_group, timeout)
    settings = {"timeout": timeout, **(options or {})}
    store = _Store(group.store)
    return Backend(
        oarlock.init(rank=group.group_rank, size=group.group_size, store=store, **settings)
    )


def _world_backend() -> Backend | None:
    """The default group's backend if that is oarlock, whose links a new group can then share."""
    world, cpu = dist.group.WORLD, torch.device("cpu")
    if world is None or cpu not in world._device_types:
        return None
    backend = world._get_backend(cpu)
    return backend if isinstance(backend, Backend) else None


class _Store:
    """PyTorch's store, with the `get` that `oarlock.init` wants: one that does not wait."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None
