"""`oarlock serve`, with a client."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from oarlock import ps

from .processes import connect, free_port, running
from .workload import LR, Workload

TABLE = "rows"
# Longer than the server takes to notice that a compaction is due.
QUIET_S = 0.25


@dataclass(frozen=True)
class Server:
    process: Popen
    address: str

    def client(self, transport: str = "shm") -> ps.Client:
        client = ps.connect([self.address], transport=transport)
        assert client.transports == [transport], client.transports
        return client


@contextmanager
def serving(*options: str | Path) -> Iterator[Server]:
    port = free_port()
    address = f"127.0.0.1:{port}"
    with running(
        (sys.executable, "-m", "oarlock", "serve", "--listen", address, *options)
    ) as child:
        connect(child, port).close()
        yield Server(child, address)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A folder for a server. The system's temporary one might be in memory, with free syncs."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tables-", dir=parent) as folder:
        yield Path(folder)


def filled_table(client: ps.Client, work: Workload) -> ps.SparseTable:
    table = client.sparse_table(TABLE, work.dim, optimizer=ps.Sgd(lr=LR))
    work.fill(table.assign)
    assert len(table) == work.rows
    return table


class Log:
    """Tells from outside when a server begins to write its shards' files anew, one by one."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, str(folder / "shard-00")
        self.written_at = self.last_write()

    def last_write(self) -> int:
        return os.stat(self.path).st_mtime_ns if os.path.exists(self.path) else 0

    def has_cycled(self) -> bool:
        """Since this was last asked."""
        before, self.written_at = self.written_at, self.last_write()
        return before != self.written_at

    def settle(self) -> None:
        """Waits until neither the server nor the disk has work left that could disturb others."""
        while True:
            os.sync()
            time.sleep(QUIET_S)
            if not any(self.folder.glob("*.new")) and not self.has_cycled():
                return
