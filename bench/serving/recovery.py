"""The time to save a checkpoint, to load it, and to restart from the log."""

import os
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from comparison.tables import figure, markdown

from .oarlock_server import TABLE, filled_table, scratch, serving
from .workload import PushHistory, Workload, WrongResult, keys_of

CANDIDATES = ("log",)
# This many pushes for each row make the folder as large as it gets.
PUSHES_PER_ROW = 4


def forget(folder: Path) -> None:
    """Drops the folder's files from the page cache, so that they are read from the disk."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def file_bytes(path: Path) -> int:
    """Of a server's folder, those that a restart reads."""
    files = (*path.glob("log*"), *path.glob("shard-??"), *path.glob("*/*.safetensors"))
    return sum(each.stat().st_size for each in files)


class Trial:
    def __init__(self, work: Workload, folder: Path) -> None:
        self.work, self.folder, self.history = work, folder, PushHistory(work)
        self.seconds: dict[str, float] = {}
        self.sizes: dict[str, int] = {}

    @contextmanager
    def timing(self, name: str, path: Path) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start
        self.sizes[name] = file_bytes(path)

    def check(self, table) -> None:
        if len(table) != self.work.rows:
            raise WrongResult(f"the table has {len(table)} rows")
        self.history.check(self.work.draw(1), table.pull)

    def restart(self, name: str) -> None:
        """From the start of the process to the first answer."""
        with ExitStack() as stack:
            with self.timing(name, self.folder):
                server = stack.enter_context(serving("--dir", self.folder))
                table = stack.enter_context(server.client()).table(TABLE)
                len(table)
            self.check(table)

    def run(self) -> None:
        """Each server is killed at the end of its block."""
        checkpoints = self.folder / "checkpoints"
        with serving("--dir", self.folder) as server, server.client() as client:
            table = filled_table(client, self.work)
            os.sync()
            with self.timing("Save a checkpoint", checkpoints):
                client.save("saved")
            # The load must undo this.
            table.push(keys_of(self.work.draw(1)[0]), self.work.gradients)
            forget(self.folder)
            with self.timing("Load it", checkpoints):
                client.load("saved")
            self.check(table)
        forget(self.folder)
        self.restart("Restart after `kill -9`, just after that load")

        with serving("--dir", self.folder) as server, server.client() as client:
            table = client.table(TABLE)
            batches = self.work.draw(int(PUSHES_PER_ROW * self.work.rows / self.work.batch))
            for keys in keys_of(batches):
                table.push(keys, self.work.gradients)
            self.history.record(batches)
        forget(self.folder)
        self.restart(f"The same, after {len(batches)} more pushes")
        self.restart("The same, with that folder in the page cache")


def measure(work: Workload, options: Namespace) -> list[str]:
    trials = []
    for _ in range(min(options.rounds, 3)):
        with scratch(options.dir) as folder:
            trials.append(Trial(work, folder))
            trials[-1].run()
    rows = [
        [name, figure(statistics.median(each.seconds[name] for each in trials)), figure(size / 1e6)]
        for name, size in trials[0].sizes.items()
    ]
    return [markdown([f"{work.rows / 1e6:g} million rows", "Seconds", "Files, MB"], rows)]
