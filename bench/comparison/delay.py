"""A TCP relay on loopback whose answers come late: python delay.py HOST:PORT SECONDS.

It prints its address, and ends with its input. It uses threads, since asyncio rounds a delay up to
whole milliseconds, and Linux's `splice`, since copying would take cores from what is measured.
"""

import contextlib
import fcntl
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

PIPE_BYTES = 1 << 20


@contextlib.contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """The address of a relay to `address`, in a process of its own."""
    command = [sys.executable, "-I", __file__, address, str(seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as relay:
        yield relay.stdout.readline().strip()


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _receive(source: socket.socket, pipe: int, deliver: Callable[[int], None]) -> None:
    with contextlib.suppress(OSError):
        # A `splice` that waited for the socket would keep the pipe locked against its reader.
        while source.recv(1, socket.MSG_PEEK):
            count = os.splice(source.fileno(), pipe, PIPE_BYTES)
            deliver(count)


def _send(pipe: int, target: socket.socket, count: int) -> None:
    while count:
        count -= os.splice(pipe, target.fileno(), count)


def _send_when_due(pipe: int, target: socket.socket, pieces: queue.SimpleQueue) -> None:
    with contextlib.suppress(OSError):
        while True:
            due, count = pieces.get()
            if (early := due - time.perf_counter()) > 0:
                time.sleep(early)
            _send(pipe, target, count)


def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return ends


def _relay(client: socket.socket, address: str, seconds: float) -> None:
    server, late = socket.create_connection(tuple(address.split(":"))), queue.SimpleQueue()
    for it in client, server:
        it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    requests, answers = _pipe(), _pipe()
    _start(_receive, client, requests[1], lambda it: _send(requests[0], server, it))
    _start(_receive, server, answers[1], lambda it: late.put((time.perf_counter() + seconds, it)))
    _start(_send_when_due, answers[0], client, late)


def _accept(listener: socket.socket, address: str, seconds: float) -> None:
    while True:
        _relay(listener.accept()[0], address, seconds)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    _start(_accept, listener, sys.argv[1], float(sys.argv[2]))
    print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
    sys.stdin.read()
