"""Handing the core's log records to `logging`."""

import logging
import sys

_LOGGER = logging.getLogger("oarlock")


def deliver(level: int, message: str, created: float, is_asked_for: bool) -> None:
    """`is_asked_for` means that OARLOCK_LOG let the record through, which overrides the logger."""
    if not (is_asked_for or _LOGGER.isEnabledFor(level)):
        return
    if _LOGGER.hasHandlers():
        record = _LOGGER.makeRecord(_LOGGER.name, level, "oarlock", 0, message, (), None)
        # The record may have waited for the GIL.
        record.relativeCreated -= 1000 * (record.created - created)
        record.created, record.msecs = created, created % 1 * 1000 // 1
        _LOGGER.handle(record)
    elif sys.stderr is not None:
        # One write, so that the lines of several ranks don't mix.
        sys.stderr.write(f"oarlock: {message}\n")
        sys.stderr.flush()
