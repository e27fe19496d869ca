"""oarlock as a backend of `torch.distributed`, for tensors on CPUs, GPUs and NPUs.

PyTorch finds `register` through an entry point, so a script needs no import:

    torch.distributed.init_process_group("oarlock")

`Embedding`, `EmbeddingBag` and `EmbeddingBagCollection` train tables on parameter servers.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "register", "step", "to_local"]

_LAZY = ("Embedding", "EmbeddingBag", "EmbeddingBagCollection", "step", "to_local")

if TYPE_CHECKING:
    from oarlock.torch._layers import (
        Embedding,
        EmbeddingBag,
        EmbeddingBagCollection,
        step,
        to_local,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._layers"), name)


def register() -> None:
    """Makes "oarlock" a backend name. This is called when the name is first used."""
    from oarlock.torch._releases import check_release

    check_release()

    import torch.distributed as dist

    from oarlock.torch._backend import create_backend
    from oarlock.torch._devices import device_types, refuse_mps
    from oarlock.torch._forwarding import forward_missing_calls

    defaults = dist.Backend.default_device_backend_map
    unclaimed = {"npu", "privateuseone"} - defaults.keys()
    dist.Backend.register_backend("oarlock", create_backend, True, device_types())
    for device in unclaimed:  # A job that names no backend should get the vendor's.
        defaults.pop(device, None)
    forward_missing_calls()
    refuse_mps()
