"""The end of a backward pass, and its errors.

Paddle's own hook for the end also runs after each inner pass of `recompute`, and Paddle turns an
exception from Python into a SystemError or an OSError. So the call that runs a pass is wrapped.
"""

import functools
import threading
from collections.abc import Callable
from typing import Protocol

from oarlock.paddle import _private


class Participant(Protocol):
    """Something that has work to do when the pass ends. Every rank gives it the same `order`."""

    order: int

    def finish(self) -> None: ...
    def abandon(self) -> None: ...


class Pass:
    def __init__(self) -> None:
        self.participants: set[Participant] = set()
        # What a hook could not raise.
        self.deferred: BaseException | None = None
        # What a layer did raise, before Paddle changed it.
        self.noted: BaseException | None = None


class _Thread(threading.local):
    running: Pass | None = None


_thread = _Thread()


def install() -> None:
    _private.RUN_BACKWARD.set(functools.partial(_run, _private.RUN_BACKWARD.get()))


def running() -> Pass | None:
    return _thread.running


def note(error: BaseException) -> None:
    if _thread.running:
        _thread.running.noted = error


def _run(run_backward: Callable[..., object], *args: object, **keywords: object) -> None:
    if _thread.running:
        run_backward(*args, **keywords)
        return
    _thread.running = this = Pass()
    try:
        try:
            run_backward(*args, **keywords)
        except Exception:
            if this.noted is None:
                raise
        if error := this.deferred or this.noted:
            raise error
        for participant in sorted(this.participants, key=lambda it: it.order):
            participant.finish()
            this.participants.remove(participant)
    finally:
        _thread.running = None
        for participant in this.participants:
            participant.abandon()
