"""Ranks that are forked, since a fresh interpreter would cost more than a fault does."""

import ctypes
import gc
import os
import signal
import sys
import tempfile
import traceback
from multiprocessing import connection

from harness import rank
from harness.job import Rank, environment, eventually

CLONE_NEWNET, PR_SET_PDEATHSIG = 0x4000_0000, 1


class ForkedRank(Rank):
    """A rank on `host`. Keywords set environment variables."""

    def __init__(self, host, **settings):
        self.host, self.log = host, tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = connection.Pipe()
        with theirs:
            self.process = Child(lambda: self._serve(theirs, environment(**settings)))
        self.pid = self.process.pid

    def _serve(self, test, variables):
        libc = ctypes.CDLL(None)
        assert libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL) == 0
        assert libc.setns(os.open(f"/run/netns/{self.host.name}", os.O_RDONLY), CLONE_NEWNET) == 0
        os.environ.clear()
        os.environ.update(variables)
        os.dup2(self.log.fileno(), 2)
        sys.stderr = sys.__stderr__
        # The parent's objects must never close these numbers, once they are in new use.
        gc.freeze()
        os.closerange(3, test.fileno())
        os.closerange(test.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        rank.main(test)


class Child:
    """A fork that runs `main` in a process group of its own. It has what a rank needs of Popen."""

    def __init__(self, main):
        self.pid, self.status = os.fork(), None
        if self.pid == 0:
            try:
                main()
                os._exit(0)
            finally:
                traceback.print_exc(file=sys.__stderr__)
                os._exit(1)
        os.setpgid(self.pid, 0)

    def send_signal(self, number):
        if not self._has_ended():
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, _timeout=None):
        eventually(self._has_ended)
        return self.status

    def _has_ended(self):
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None
