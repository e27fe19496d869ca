"""Calls that are under way, as Paddle's tasks."""

from collections.abc import Sequence
from datetime import timedelta

from paddle import Tensor

import oarlock
from oarlock.paddle import _backward, _private

_NO_LIMIT = timedelta(0)


class Finished:
    """The task of a blocking call."""

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def is_completed(self) -> bool:
        return True

    def is_sync(self) -> bool:
        return True


FINISHED = Finished()


class Pending:
    """The task of a call made with `sync_op=False`. It is in `backlog` until it is seen to end."""

    def __init__(self, work: oarlock.Work, tensors: Sequence[Tensor], backlog: "Backlog") -> None:
        self._work = work
        self._tensors = tensors
        self._backlog = backlog

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        try:
            self._work.wait(timeout.total_seconds() or None)
        except oarlock.Error as error:
            _backward.note(error)
            raise
        self._backlog.discard(self)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """Raises the error of a call that failed, as Paddle's scripts go on to read the result."""
        return self._work.done() and self.wait()

    def is_sync(self) -> bool:
        return False

    def has_ended(self) -> bool:
        return self._work.done()

    def uses(self, tensor: Tensor) -> bool:
        return any(_private.share_memory(tensor, own) for own in self._tensors)


Task = Finished | Pending


class Backlog:
    """The calls that nobody has waited for, oldest first. `paddle.distributed.wait` needs them."""

    def __init__(self) -> None:
        self._tasks: dict[Pending, None] = {}

    def add(self, work: oarlock.Work, tensors: Sequence[Tensor]) -> Pending:
        # A script that drops its tasks must not keep their tensors for ever.
        while (oldest := next(iter(self._tasks), None)) and oldest.has_ended():
            self.discard(oldest)
        task = Pending(work, tensors, self)
        self._tasks[task] = None
        return task

    def discard(self, task: Pending) -> None:
        self._tasks.pop(task, None)

    def wait(self, tensor: Tensor | None = None) -> None:
        """For the calls on the memory of `tensor`, or for all."""
        for task in list(self._tasks):
            if tensor is None or task.uses(tensor):
                task.wait()
