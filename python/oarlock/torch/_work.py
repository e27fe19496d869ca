"""Calls that are under way, as PyTorch's Work and Future.

The core's progress thread moves the data, and needs no Python. The threads here only complete
futures, so a program that asks for none has none.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

import oarlock

Job = Callable[[], object]

_NO_LIMIT = timedelta(0)
# A user's callback that never returns must not keep the process from ending.
_JOIN_LIMIT_S = 5.0


class Work(dist.Work):
    """The core's calls behind one of PyTorch's. `submit` runs a job in the background."""

    def __init__(
        self,
        calls: Sequence[oarlock.Work],
        outputs: list[torch.Tensor],
        submit: Callable[[Job], None],
    ) -> None:
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._submit = submit
        self._future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout > _NO_LIMIT else None
        for call in self._calls:
            call.wait(None if deadline is None else max(deadline - time.monotonic(), 0.0))
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        sender = self._calls[0].wait() if self._calls else None
        if sender is None:
            raise ValueError("only a receive has a source rank")
        return sender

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


class Completer:
    """The threads that wait for one group's calls, and then run their futures' callbacks."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._threads: list[threading.Thread] = []

    def in_order(self, job: Job) -> None:
        """For collectives, which end in the order in which they began: one thread serves all."""
        if threading.current_thread() is self._worker:
            # A callback made this call, and may go on to wait for it, as PowerSGD's do.
            job()
            return
        if self._worker is None:
            self._worker = self._start(self._serve)
        self._jobs.put(job)

    def apart(self, job: Job) -> None:
        """For a send or a receive, which may end at any time and must hold up nothing else."""
        self._start(job)

    def stop(self) -> None:
        """A thread that is still inside PyTorch when the interpreter ends aborts the process."""
        self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_JOIN_LIMIT_S)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds the call's tensors.

    def _start(self, job: Job) -> threading.Thread:
        thread = threading.Thread(target=job, name="oarlock-futures", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return thread
