"""What the workers of `--servers` do: push, and note each push in a file that outlasts a kill."""

import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np

from harness import receipts
from harness.trainer import Trainer
from oarlock import ps

WORKERS = 3
MODES = {"async": ps.Async(), "sync": ps.Sync(WORKERS), "stale": ps.Stale(WORKERS, 2)}
# Each worker has a thread and a client for each group. In one loop, a push that a kill has taken
# would sooner or later leave one worker waiting in `sync` for another that waits in `stale`.
GROUPS = ["async", "sync"], ["stale"]
PAUSE_S = 0.01


class Progress:
    """Counters in a file that the workers and their supervisor share."""

    def __init__(self, path):
        self.path = path
        shape = 5, len(MODES), WORKERS
        counters = np.memmap(path, np.int64, "r+" if path.exists() else "w+", shape=shape)
        # By table and worker: the numbers of the last pushes, and counts for the report.
        self.begun, self.ended, self.errors, self.failed_clients, flags = counters
        # The supervisor sets the first. Worker 0 answers with the step after which all stop.
        self.is_stopping, self.last_step = flags[0, :1], flags[1, :1]

    def __reduce__(self):
        return Progress, (self.path,)


def train(addresses, worker, timeout, progress):
    threads = ThreadPoolExecutor()
    runs = [threads.submit(push_to, it, addresses, worker, timeout, progress) for it in GROUPS]
    for run in wait(runs, return_when=FIRST_EXCEPTION).done:
        run.result()


def push_to(names, addresses, worker, timeout, progress):
    def declare(client):
        return {name: receipts.declare(client, name, MODES[name]) for name in names}

    trainer = Trainer(addresses, declare, worker=worker, timeout=timeout)
    while True:
        for name in names:
            at = list(MODES).index(name), worker
            errors, failed_clients = trainer.error_count, len(trainer.failed_clients)
            progress.begun[at] = number = int(progress.ended[at]) + 1
            trainer.push(name, *receipts.make_push(worker, number, len(addresses), MODES[name]))
            progress.ended[at] = number
            progress.errors[at] += trainer.error_count - errors
            progress.failed_clients[at] += len(trainer.failed_clients) - failed_clients
        if progress.is_stopping[0]:
            if "sync" in names and is_last_step(trainer, worker, progress):
                return trainer.close()
            # The others would wait in `stale` for a worker that has failed to leave.
            if "stale" in names and trainer.close():
                return
        time.sleep(PAUSE_S)


def is_last_step(trainer, worker, progress):
    """All workers stop after the same step, so that no step lacks one."""
    steps = trainer.call(lambda tables: tables["sync"].steps)
    if worker == 0 and not progress.last_step[0]:
        progress.last_step[0] = steps + 1
    return steps == progress.last_step[0]
