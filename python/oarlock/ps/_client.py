"""Connecting to the servers, and the calls that are not about one table."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from oarlock import Mismatch, _native
from oarlock.ps import _definition, _launcher
from oarlock.ps._arrays import as_floats
from oarlock.ps._settings import Init, Mode, Optimizer
from oarlock.ps._tables import DenseTable, SparseTable, Tensor, wrap

if TYPE_CHECKING:
    from typing_extensions import Self

# This process's clients, numbered in the order in which they were made.
_clients: weakref.WeakValueDictionary[int, Client] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def connect(
    servers: str | Iterable[str] | None = None,
    *,
    worker: int | None = None,
    timeout: float | None = None,
    peer_timeout: float | None = None,
    transport: str | None = None,
    secret: str | None = None,
    encrypt: bool | None = None,
) -> Client:
    """Waits for the servers, which may start later, and returns their client.

    `servers` has each "host:port", in a list or a comma-separated string, in the same order for all
    clients. It defaults to OARLOCK_SERVERS, or else to the list from Paddle's launcher. `worker`
    identifies this process across restarts, and defaults to the launcher's rank. The other options
    are those of `oarlock.init`.
    """
    _launcher.serve_if_asked(secret, encrypt)
    if isinstance(servers, str):
        servers = [servers]
    addresses = None if servers is None else list(servers)
    if not all(isinstance(address, str) for address in addresses or []):
        raise TypeError(f'servers must be strings such as "node0:29500", not {addresses}')
    worker = None if worker is None else _definition.natural("worker", worker)
    options = timeout, peer_timeout, transport, secret, encrypt
    return Client(_native.PsClient(addresses, worker, *options))


class Client:
    """A connection to all servers, which threads may share. `connect` makes one.

    Leaving a `with` block closes it. If an exception ends the block, the other workers are told
    that this one failed, and not that it has finished.
    """

    def __init__(self, core: _native.PsClient) -> None:
        self._core = core
        _clients[next(_numbers)] = self

    @property
    def worker(self) -> int | None:
        """This worker's number, or None if it has none."""
        return self._core.worker()

    @property
    def transports(self) -> list[str]:
        """For each server, "shm", "tcp" or "rdma"."""
        return self._core.transports()

    def sparse_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer | None = None,
        init: Init | None = None,
        mode: Mode | None = None,
        admit_after: int = 1,
        evict_after: int | None = None,
    ) -> SparseTable:
        """Makes a table, or opens it if it exists with the same definition.

        Rows start at zero without `init`. A key gets its row at its `admit_after`-th push, and
        loses it when the last `evict_after` steps have not updated it.
        """
        dim = _definition.natural("dim", dim)
        definition = _definition.encode(
            {"sparse": dim}, optimizer, mode, init, admit_after, evict_after
        )
        table = SparseTable(self, self._core.declare(name, definition, None), dim)
        table._mode_was_given = mode is not None
        return table

    def dense_table(
        self,
        name: str,
        initial: Tensor,
        *,
        optimizer: Optimizer | None = None,
        mode: Mode | None = None,
    ) -> DenseTable:
        """Makes a table that holds `initial`. One that exists is opened, and keeps its values."""
        initial = as_floats("initial", initial)
        shape = tuple(initial.shape)
        definition = _definition.encode({"dense": shape}, optimizer, mode)
        table = DenseTable(self, self._core.declare(name, definition, initial), shape)
        table._mode_was_given = mode is not None
        return table

    def table(self, name: str) -> SparseTable | DenseTable:
        """Opens a table that exists."""
        return wrap(self, self._core.table(name))

    def tables(self) -> list[str]:
        """The names of all tables."""
        return self._core.tables()

    def drop(self, name: str) -> None:
        """Deletes a table."""
        self._core.drop_table(name)

    def save(self, name: str, meta: bytes = b"") -> None:
        """Writes a checkpoint of all tables into the servers' folders. `load` returns `meta`."""
        self._core.save(name, meta)

    def load(
        self,
        name: str,
        *,
        tables: Iterable[str] | str | None = None,
        others: Literal["keep", "drop"] | None = None,
    ) -> bytes:
        """Replaces the tables with those of a checkpoint, and returns its `meta`.

        If the servers have tables that it lacks, `others` must say what becomes of them. With
        `tables`, just those are loaded, and all others are kept.
        """
        if others not in (None, "keep", "drop"):
            raise ValueError(f'others must be "keep" or "drop", not {others!r}')
        if tables is None:
            return self._core.load(name, None if others is None else others == "keep")
        if others == "drop":
            raise ValueError("loading single tables keeps the others: use drop() for those")
        return self._core.load_tables(name, [tables] if isinstance(tables, str) else list(tables))

    def checkpoints(self) -> list[str]:
        """The names of the complete checkpoints, oldest first."""
        return self._core.checkpoints()

    def delete_checkpoint(self, name: str) -> None:
        self._core.delete_checkpoint(name)

    def close(self) -> None:
        """Waits for the calls under way, and leaves: other workers no longer wait for this one.

        It raises the error of a failed push whose `Work` was dropped without a wait.
        """
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_success = isinstance(error, SystemExit) and error.code in (None, 0)
        if error is None or is_success or isinstance(error, GeneratorExit):
            self._core.close()
        else:
            self._core.abort()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        worker = "an unnamed worker" if self.worker is None else f"worker {self.worker}"
        return f"<oarlock.ps.Client: {worker}>"

    def _pickle_table(self, name: str, table_id: int, mode_was_given: bool) -> tuple[Any, ...]:
        return _unpickle_table, (self._core.addresses(), name, table_id, mode_was_given)


# Users' pickles hold this function's module, name and arguments, so those must keep working.
def _unpickle_table(
    servers: list[str], name: str, table_id: int, mode_was_given: bool
) -> SparseTable | DenseTable:
    table = (_open_client_of(servers) or connect(servers)).table(name)
    if table._id() != table_id:
        raise Mismatch(
            f"the table {name!r} at {', '.join(servers)} is not the one that was pickled, but "
            f"another of that name. Load the checkpoint that has the pickled one first"
        )
    table._mode_was_given = mode_was_given
    return table


def _open_client_of(servers: list[str]) -> Client | None:
    """The latest, if there are several."""
    for reference in reversed(_clients.valuerefs()):
        client = reference()
        if client and client._core.is_open() and client._core.addresses() == servers:
            return client
    return None
