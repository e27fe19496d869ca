"""The errors that fail a communicator. A refused argument is a ValueError or a TypeError."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A call failed. `ranks` lists the ranks at fault, where any are known to be."""

    __module__ = "oarlock"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class PeerLost(Error):
    """A rank died, or left while a call still needed it."""

    __module__ = "oarlock"


class LinkFailed(Error):
    """The connection between two ranks broke, or could not be made."""

    __module__ = "oarlock"


class Timeout(Error):
    """Some ranks did not arrive in time."""

    __module__ = "oarlock"


class Mismatch(Error):
    """Ranks disagree on a call, or on the job."""

    __module__ = "oarlock"


class Aborted(Error):
    """The communicator was aborted, interrupted or closed."""

    __module__ = "oarlock"
