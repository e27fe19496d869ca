"""Real `oarlock serve` processes that a test starts, kills and starts again.

In tests/ps the `servers` fixture makes them. Elsewhere:

    with Servers(2, tmp_path) as servers:
        client = servers.connect()
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from signal import SIGTERM

import oarlock
from harness.job import WAIT_LIMIT_S, environment, eventually, free_port

OARLOCK = [sys.executable, "-m", "oarlock"]


def folder_bytes(folder):
    """The sizes of all files in a folder, which a server may be changing."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def ulimit(option, size_bytes):
    """A `prefix` that limits a server's memory: `-d` its data, and `-v` its addresses."""
    return ["sh", "-c", f'ulimit {option} {size_bytes >> 10} && exec "$@"', "sh"]


class Server:
    """One address and folder, and the process that serves them, once `start` has been called.

    `options` go to the command, `prefix` is a command that runs it, such as `ip netns exec NAME`,
    and other keywords set environment variables. All can be changed between starts.
    """

    def __init__(self, folder=None, *, options=(), host="127.0.0.1", prefix=(), **settings):
        self.folder, self.options, self.prefix, self.settings = folder, options, prefix, settings
        self.port = free_port()
        self.address = f"{host}:{self.port}"
        self.process, self.said_before = None, 0
        self.log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        # While the server is down, this keeps `free_port` from giving its port to another test.
        # Only Linux lets the server bind beside it.
        self.claim = socket.socket()
        if sys.platform == "linux":
            self.claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.claim.bind(("127.0.0.1", self.port))

    @property
    def pid(self):
        return self.process.pid

    def start(self, wait=True):
        assert self.process is None or self.process.poll() is not None, "it is running"
        self.said_before = os.fstat(self.log.fileno()).st_size
        folder = ["--dir", self.folder] if self.folder else []
        listen = ["--listen", self.address] if self.address else []
        command = [*self.prefix, *OARLOCK, "serve", *listen, *folder]
        self.process = subprocess.Popen(
            list(map(str, [*command, *self.options])),
            env=environment(**self.settings),
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
        )
        return self.await_listening() if wait else self

    def await_listening(self):
        self.await_saying("listening on")
        return self

    def await_saying(self, words):
        eventually(lambda: self.process.poll() is not None or words in self.stderr(), WAIT_LIMIT_S)
        assert words in self.stderr(), f"status {self.process.returncode}:\n{self.stderr()}"

    def fail_to_start(self):
        """Starts a server that must refuse to run, and returns what it said."""
        status = self.start(wait=False).process.wait(WAIT_LIMIT_S)
        assert status > 0, f"status {status}:\n{self.stderr()}"
        return self.stderr()

    def stderr(self):
        """What it has written since it was last started."""
        return os.pread(self.log.fileno(), 1 << 20, self.said_before).decode(errors="replace")

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self, number=SIGTERM):
        """Asks it to stop, which it must do cleanly."""
        self.signal(number)
        status = self.process.wait(WAIT_LIMIT_S)
        assert status == 0, f"status {status}:\n{self.stderr()}"

    def restart(self, wait=True):
        """Kills it, and starts it again on the same port and folder."""
        self.kill()
        return self.start(wait)

    def discard(self):
        if self.process is not None:
            self.kill()
        self.said_before = 0
        sys.stderr.write(self.stderr())
        self.log.close()
        self.claim.close()


class Servers(list):
    """The servers of one job, which are listening unless `start` is false.

    With a `folder` they keep their tables in its `server-0`, `server-1` and so on. Other keywords
    are those of `Server`.
    """

    def __init__(self, count=1, folder=None, *, start=True, **keywords):
        folders = [folder and folder / f"server-{index}" for index in range(count)]
        super().__init__(Server(own, **keywords) for own in folders)
        self.clients = []
        try:
            if start:
                self.start()
        except BaseException:
            self.discard()
            raise

    @property
    def addresses(self):
        return [server.address for server in self]

    @property
    def variables(self):
        """What tells `ps.connect()` in another process where they are."""
        return {"OARLOCK_SERVERS": ",".join(self.addresses)}

    def connect(self, **options):
        """A client in this process, which is closed before the servers are discarded."""
        from oarlock import ps

        self.clients.append(ps.connect(self.addresses, **{"timeout": WAIT_LIMIT_S} | options))
        return self.clients[-1]

    def start(self):
        for server in self:
            server.start(wait=False)
        for server in self:
            server.await_listening()

    def kill(self):
        for server in self:
            server.kill()

    def stop(self):
        for server in self:
            server.stop()

    def restart(self):
        self.kill()
        self.start()

    def discard(self):
        while self.clients:
            with contextlib.suppress(oarlock.Error):
                self.clients.pop().close()
        while self:
            self.pop().discard()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.discard()
