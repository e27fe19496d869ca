"""Parameter servers and their workers, with what must hold of the tables after any fault."""

import contextlib
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from chaos.training import MODES, WORKERS, Progress, train
from harness import receipts
from harness.disks import cut_power, give_disk
from harness.job import WAIT_LIMIT_S, Job, Rank, eventually
from harness.network import Network
from harness.servers import Servers
from oarlock import ps

SERVERS = 3
DISK_BYTES = 64 << 20
FAULTS_PER_JOB = 25
SAVE_ONE_IN = 5
SHORT_TIMEOUT_S, LONG_TIMEOUT_S = 1, WAIT_LIMIT_S / 2
# Somewhat more than the default of `--sync`.
SYNC_S = 1.2
SECRET = {"OARLOCK_SECRET": "chaos"}


class ServerTarget:
    """Host i has server i, with a disk of its own, and worker i."""

    def __init__(self, rng, history):
        self.rng, self.history = rng, history
        self.sync, self.timeout = "1", LONG_TIMEOUT_S
        self.faults_left, self.tally = FAULTS_PER_JOB, Counter()
        # The pushes that were under way when their workers were killed.
        self.in_doubt = set()
        # Whether a client that is gone may have made pushes that are not on disk yet.
        self.has_orphans = False

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.progress, self.network = Progress(folder / "progress"), Network()
            stack.callback(self.network.delete)
            hosts = [self.network.add_host(families=[4]) for _ in range(max(SERVERS, WORKERS))]
            self.servers = Servers(SERVERS, start=False, OARLOCK_PEER_TIMEOUT=15, **SECRET)
            for server, host in zip(self.servers, hosts, strict=False):
                server.address, server.prefix = f"{host.address[4]}:{server.port}", host.prefix
                stack.enter_context(give_disk(server, folder, DISK_BYTES))
            stack.enter_context(self.servers)
            self._start_servers()

            self.saver = Rank(hosts[-1].prefix, **SECRET)
            stack.callback(self.saver.discard)
            self.job = Job(Rank(host.prefix, **SECRET) for host in hosts[:WORKERS])
            stack.callback(self.job.discard)
            self._start_training(range(WORKERS))
            self.await_pushes()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        with self._cleanup:
            if kind is None:
                self._check_the_end()

    def is_large_enough(self):
        return self.faults_left > 0

    def describe(self, job):
        return f"the workers {[worker.pid for worker in job]}"

    def note(self, words):
        self.history.append(f"    {words}")

    def settle(self):
        self.faults_left -= 1
        if self.rng.randrange(SAVE_ONE_IN) == 0:
            self.note("a save")
            with self.saving():
                pass

    def totals(self):
        progress = self.progress
        counters = progress.ended, progress.errors, progress.failed_clients
        sums = zip(["pushes", "errors", "failed clients"], counters, strict=True)
        return self.tally + Counter({name: int(it.sum()) for name, it in sums})

    def await_pushes(self):
        """Waits until each worker has begun and ended a new push to each table."""
        goal = self.progress.begun + 1

        def is_reached():
            for server in self.servers:
                assert server.process.poll() is None, f"a server has ended:\n{server.stderr()}"
            for worker in self.job:
                if not worker.is_busy_after(0):
                    raise AssertionError(f"a worker has stopped: {worker.result()}")
            return (self.progress.ended >= goal).all()

        eventually(is_reached, WAIT_LIMIT_S)

    def use_sync(self, when):
        if when != self.sync:
            self.note(f"a clean restart with --sync {when}")
            self.sync = when
            self.servers.stop()
            self._start_servers()
            self.await_pushes()

    def use_timeout(self, seconds):
        if seconds != self.timeout:
            self.note(f"new clients with a timeout of {seconds} s")
            self._stop_training()
            self.has_orphans |= self.timeout == SHORT_TIMEOUT_S
            self.timeout = seconds
            self._start_training(range(WORKERS))
            self.await_pushes()

    def await_orphans(self):
        """A power loss may take what a dead or failed client pushed in the last second."""
        self.use_timeout(LONG_TIMEOUT_S)
        if self.has_orphans:
            time.sleep(SYNC_S)
            # On a busy machine the servers' own sync may be late.
            for server in self.servers:
                server.disk.sync()
            self.has_orphans = False
            self.await_pushes()

    @contextlib.contextmanager
    def without_workers(self, workers):
        """Kills these workers, and starts new ones afterwards."""
        for worker in workers:
            self.job[worker].kill()
        yield
        for worker in workers:
            for index, table in enumerate(MODES):
                number = int(self.progress.begun[index, worker])
                if number > self.progress.ended[index, worker]:
                    self.in_doubt.add((table, worker, number))
                    self.progress.ended[index, worker] = number
            self.job[worker].discard()
            self.job[worker] = Rank(self.network.hosts[worker].prefix, **SECRET)
            self.has_orphans = True
        self._start_training(workers)

    @contextlib.contextmanager
    def saving(self):
        """Saves while the block runs, and checks that the parts are one cut."""
        required = self._pushes_up_to(self.progress.ended) - self.in_doubt
        self._start_with_client(lambda client: client.save("cut"))
        yield
        self.saver.result()
        optional = self._pushes_up_to(self.progress.begun)
        parts = receipts.read_parts(self.servers, "cut")
        self.saved_steps = receipts.check(parts, MODES, required, optional)
        self._start_with_client(lambda client: client.delete_checkpoint("cut"))
        self.saver.result()

    def _check_the_end(self):
        self.history.append("the end: all workers close, and all servers lose power")
        self.await_orphans()
        self._stop_training()
        cut_power(self.servers)
        self.servers.start()
        with self.saving():
            pass
        self._start_with_client(lambda client: {it: client.table(it).steps for it in MODES})
        assert (steps := self.saver.result()) == self.saved_steps, f"{steps}, {self.saved_steps}"

    def _pushes_up_to(self, numbers):
        return {
            (list(MODES)[index], worker, number)
            for (index, worker), last in np.ndenumerate(numbers.copy())
            for number in range(1, last + 1)
        }

    def _start_with_client(self, function):
        addresses = self.servers.addresses

        def call(_):
            with ps.connect(addresses, timeout=LONG_TIMEOUT_S) as client:
                return function(client)

        self.saver.start(call)

    def _start_servers(self):
        for server in self.servers:
            server.options = ["--sync", self.sync, "--compact-after", "256K", "--threads", 2]
        self.servers.start()

    def _start_training(self, workers):
        addresses, timeout, progress = self.servers.addresses, self.timeout, self.progress
        for worker in workers:
            self.job[worker].start(lambda _, it=worker: train(addresses, it, timeout, progress))

    def _stop_training(self):
        self.progress.is_stopping[0] = True
        self.job.results()
        self.progress.is_stopping[0] = self.progress.last_step[0] = 0
