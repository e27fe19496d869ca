"""Starting and ending servers."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from comparison.shell import Command, Unavailable, say

START_TIMEOUT_S = 300


@contextmanager
def running(command: Command, **options) -> Iterator[subprocess.Popen]:
    """Kills the program at the end. Its output is shown only if something failed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, **streams, **options)
        try:
            yield process
        except Exception:
            output.seek(0)
            say("\n    ".join([f"output of {command[0]}:", *output.read().splitlines()[-10:]]))
            raise
        finally:
            process.kill()
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connect(server: subprocess.Popen, address: int | Path) -> socket.socket:
    """Waits until the server listens, at a port of the loopback or at a Unix socket."""
    family, target = socket.AF_INET, ("127.0.0.1", address)
    if isinstance(address, Path):
        family, target = socket.AF_UNIX, str(address)
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket(family) as attempt, suppress(ConnectionError, FileNotFoundError):
            attempt.connect(target)
            return attempt.dup()
        time.sleep(0.005)
    raise Unavailable("its server did not start")


def memory_bytes(process: subprocess.Popen, field: str) -> int:
    """A field of the process's status, such as VmRSS."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024
