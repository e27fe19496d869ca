"""Valkey, with the row's 8-byte key as a string's name and its floats as the string."""

import functools
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from comparison.install import Package, conda, pip

from .processes import connect, running
from .workload import Workload, WrongResult

VALKEY = Package("Valkey", "valkey", functools.partial(conda, "valkey-server"))
HIREDIS = Package("hiredis", "hiredis", lambda folder: pip(folder, "hiredis"))
# Keys to an MGET, and threads. Short MGETs are twice as fast, since Valkey prefetches their keys.
SETTINGS = ((16, 1), (32, 1), (64, 1), (128, 1), (1024, 1), (128, 2))
PREFETCH_MAX = 128
# For whichever allocator it was built with.
HUGE_PAGES = {"JE_MALLOC_CONF": "thp:always", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def strings(lines: np.ndarray) -> np.ndarray:
    """Each line of the array as a string of the protocol, in a line of bytes."""
    data = lines.view(np.uint8).reshape(len(lines), -1)
    head, tail = (np.frombuffer(text, np.uint8) for text in (b"$%d\r\n" % data.shape[1], b"\r\n"))
    framed = np.empty((len(data), len(head) + data.shape[1] + 2), np.uint8)
    framed[:, : len(head)], framed[:, len(head) : -2], framed[:, -2:] = head, data, tail
    return framed


class Client:
    def __init__(self, link: socket.socket, dim: int) -> None:
        sys.path.append(str(HIREDIS.folder()))
        import hiredis

        self.link, self.dim = link, dim
        self.pack, self.reader = hiredis.pack_command, hiredis.Reader()
        self.buffer = memoryview(bytearray(1 << 20))

    def receive(self, into: memoryview) -> int:
        if count := self.link.recv_into(into):
            return count
        raise ConnectionError("Valkey closed the connection")

    def reply(self) -> bytes | list[bytes]:
        while (reply := self.reader.gets()) is False:
            self.reader.feed(self.buffer, 0, self.receive(self.buffer))
        if isinstance(reply, Exception):
            raise WrongResult(f"Valkey said: {reply}")
        return reply

    def configure(self, size: int, threads: int) -> None:
        prefetch = ("prefetch-batch-max-size", min(size, PREFETCH_MAX))
        self.link.sendall(self.pack(("CONFIG", "SET", *prefetch, "io-threads", threads)))
        self.reply()

    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        pairs = np.hstack([strings(keys), strings(rows)])
        self.link.sendall(b"*%d\r\n$4\r\nMSET\r\n" % (1 + 2 * len(keys)) + pairs.tobytes())
        self.reply()

    def pull_with_hiredis(self, size: int, keys: np.ndarray) -> np.ndarray:
        """Calls hiredis directly, without the layers of redis-py or valkey-py."""
        names, starts = keys.view("V8").tolist(), range(0, len(keys), size)
        for start in starts:
            self.link.sendall(self.pack((b"MGET", *names[start : start + size])))
        data = b"".join([b"".join(self.reply()) for _ in starts])
        return np.frombuffer(data, np.float32).reshape(-1, self.dim)

    def pull_with_numpy(self, size: int, keys: np.ndarray) -> np.ndarray:
        """Makes no Python object for a key or a row. It works only if no key is missing."""
        count, row_bytes = len(keys) // size, 4 * self.dim
        command = np.frombuffer(b"*%d\r\n$4\r\nMGET\r\n" % (size + 1), np.uint8)
        names = strings(keys).reshape(count, -1)
        self.link.sendall(np.hstack([np.broadcast_to(command, (count, len(command))), names]))

        list_head, row_head = len(b"*%d\r\n" % size), len(b"$%d\r\n" % row_bytes)
        total = count * list_head + len(keys) * (row_head + row_bytes + 2)
        if len(self.buffer) < total:
            self.buffer = memoryview(bytearray(total))
        received = 0
        while received < total:
            received += self.receive(self.buffer[received:total])
        lists = np.frombuffer(self.buffer, np.uint8, total).reshape(count, -1)[:, list_head:]
        rows = lists.reshape(count, size, -1)[:, :, row_head:-2]
        return rows.copy().view(np.float32).reshape(-1, self.dim)


@contextmanager
def filled(work: Workload) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "socket"
        only_unix = ("--port", "0", "--unixsocket", path)
        in_memory = ("--save", "", "--appendonly", "no", "--dir", folder, "--disable-thp", "no")
        command = (VALKEY.folder() / "bin/valkey-server", *only_unix, *in_memory)
        with running(command, env=os.environ | HUGE_PAGES) as server, connect(server, path) as link:
            client = Client(link, work.dim)
            work.fill(client.assign)
            yield client
