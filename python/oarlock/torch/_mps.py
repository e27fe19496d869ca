"""Refuses collectives on Apple's GPU.

PyTorch has no kernel for them, so such a call never reaches a backend. Its own error suggests a
fallback to the CPU, which drops the collective's result.
"""

import functools
from typing import NoReturn

import torch


@functools.cache  # The kernels last as long as the library does.
def refuse_mps() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and _has_kernel(name, "CPU") and not _has_kernel(name, "MPS"):
            library.impl(name.removeprefix("c10d::"), _refuse, "MPS")  # type: ignore[no-untyped-call]
    return library


def _has_kernel(name: str, device: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, device)


def _refuse(*_args: object, **_keywords: object) -> NoReturn:
    raise ValueError(
        "the tensor is on Apple's GPU (mps), which oarlock can't use: pass tensor.cpu(), and copy "
        "the result back. In place of DDP, average the gradients as docs/platforms.md shows"
    )
