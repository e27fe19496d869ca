"""oarlock as a backend of `torch.distributed`, for CPU tensors.

PyTorch finds `register` through an entry point, so a script needs no import:

    torch.distributed.init_process_group("oarlock")
"""

import torch
import torch.distributed as dist

from oarlock.torch._join import create_backend
from oarlock.torch._mps import refuse_mps

__all__ = ["register"]


def register() -> None:
    """Makes "oarlock" a backend name. PyTorch calls this when the name is first used."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
        raise ImportError(f"oarlock needs PyTorch 2.14 or later, and this is {torch.__version__}")
    dist.Backend.register_backend("oarlock", create_backend, extended_api=True, devices=["cpu"])
    refuse_mps()
