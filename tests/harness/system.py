"""A rank's sockets, descriptors and threads, as Linux shows them."""

import contextlib
import os
import socket
from pathlib import Path

from harness.job import PATIENCE_S, eventually


def descriptors_and_threads(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task"))


def shared_bytes():
    """The memory behind the shared files that this process has open."""
    files = [path for path in Path("/proc/self/fd").iterdir() if "memfd" in str(path.resolve())]
    return sum(path.stat().st_blocks * 512 for path in files)


def listeners(pid):
    """The addresses, in the kernel's hexadecimal, and ports on which a process takes TCP."""
    held = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(link))
    tables = "".join(Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for line in tables.splitlines()]
    ends = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    return [(host, int(port, 16)) for host, port in ends]


def connect(port):
    """A connection to a rank that listens on loopback, or is about to."""
    connections = []

    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            connections.append(socket.create_connection(("127.0.0.1", port), PATIENCE_S / 2))
        return connections

    eventually(attempt)
    return connections[0]
