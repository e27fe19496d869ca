"""Calls that are under way, as PyTorch's Work and Future."""

import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

import oarlock
from oarlock.torch._background import Background, Job

_NO_LIMIT = timedelta(0)


class Work(dist.Work):
    """The core's calls behind one of PyTorch's. They end in order, and fill `outputs`."""

    def __init__(
        self,
        calls: Sequence[oarlock.Work],
        outputs: list[torch.Tensor],
        background: Background,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._background = background
        self._future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout > _NO_LIMIT else None
        for call in self._calls:
            call.wait(None if deadline is None else max(deadline - time.monotonic(), 0.0))
            self._background.forget(call)
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[torch.Tensor]]:
        if self._future is None:
            # A callback that raises fails its future for C++ too, where DDP waits. There, the
            # error of `set_exception` would be only a value of the wrong type.
            trigger: Future[None] = Future()
            self._future = trigger.then(lambda _: self.result())
            if self.is_completed():
                trigger.set_result(None)
            else:
                self._submit(lambda: trigger.set_result(None))
        return self._future

    def _submit(self, job: Job) -> None:
        self._background.run_in_order(job)


class Transfer(Work):
    """A send or a receive. It may end at any time, so no other future may queue behind its own."""

    def source_rank(self) -> int:
        sender = self._calls[0].wait()
        if sender is None:
            raise ValueError("a send has no source rank")
        return sender

    def _submit(self, job: Job) -> None:
        self._background.run_apart(job)
