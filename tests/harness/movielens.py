"""What the tests of the PyTorch and the Paddle recommender have in common."""

import importlib
import os
import re
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from harness.servers import Servers
from oarlock import ps

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    """Runs an example on forked ranks. `run_ranks` must leave it to the example to join them."""

    def __init__(self, name, run_ranks, folder, monkeypatch):
        monkeypatch.syspath_prepend(EXAMPLES)
        self.module, self.ratings = map(importlib.import_module, [name, "ratings"])
        self.ratings.load()  # Once, for all ranks.
        self.run_ranks, self.folder = run_ranks, folder

    def run(self, servers, *arguments, at_step=(None, None), **options):
        """Returns rank 0's output. `at_step` is a step, and what each rank calls before it."""
        ratings, (when, act) = self.ratings, at_step
        batches, report = ratings.batches, ratings.report

        def interrupted_batches(train, steps, rank, size):
            for step, batch in batches(train, steps, rank, size):
                if step == when:
                    act(rank)
                yield step, batch

        def recorded_report(who, guesses):
            np.save(self.folder / "guesses.npy", guesses)
            report(who, guesses)

        def body(rank):
            os.environ.update(servers.variables if servers else {}, RANK=str(rank))
            os.environ["WORLD_SIZE"] = "2" if servers else "1"
            sys.argv[1:] = arguments
            ratings.batches, ratings.report = interrupted_batches, recorded_report
            with open(self.folder / f"{rank}.out", "w") as output, redirect_stdout(output):
                self.module.main()

        self.run_ranks(2 if servers else 1, body, **options)
        return (self.folder / "0.out").read_text()

    def bits(self, servers):
        """The last run's guesses, which depend on the dense part too, and its tables."""
        found = {"guesses": np.load(self.folder / "guesses.npy").tobytes()}
        with ps.connect(servers.addresses) as client:
            for name in client.tables():
                keys, rows = map(np.concatenate, zip(*client.table(name).scan(), strict=True))
                found[name] = dict(zip(keys.tolist(), map(bytes, rows), strict=True))
        return found


def errors(output):
    [found] = re.findall(r"RMSE ([\d.]+) \(predicting the mean: ([\d.]+)\)", output)
    return tuple(map(float, found))


def check_error_with_a_server_killed(example):
    alone, of_mean = errors(example.run(None, "--alone"))
    with Servers(2, example.folder) as servers:
        victim = servers[1].pid

        def kill_a_server(rank):
            if rank == 0:
                os.kill(victim, signal.SIGKILL)
                os.kill(os.getppid(), signal.SIGUSR1)

        # Only this process can restart it, and it is waiting for the ranks meanwhile.
        before = signal.signal(signal.SIGUSR1, lambda *_: servers[1].restart())
        try:
            output = example.run(servers, at_step=(90, kill_a_server))
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert servers[1].pid != victim
    assert "2 trainers, 2 servers" in output
    error, _ = errors(output)
    assert error < 0.88 * of_mean
    assert abs(error / alone - 1) < 0.02


def check_that_a_killed_job_resumes(example):
    arguments = ["--steps=16", "--save-every=6"]
    with Servers(2, example.folder / "unbroken") as servers:
        assert "resuming" not in example.run(servers, *arguments)
        unbroken = example.bits(servers)

    def die(_rank):
        os.kill(os.getpid(), signal.SIGKILL)

    # Each time, the servers' logs hold steps beyond the last checkpoint.
    with Servers(2, example.folder / "broken") as servers:
        killed = [-signal.SIGKILL] * 2
        example.run(servers, *arguments, at_step=(3, die), exit_codes=killed)
        output = example.run(servers, *arguments, at_step=(9, die), exit_codes=killed)
        assert "resuming at step 0" in output
        servers.restart()
        assert "resuming at step 6" in example.run(servers, *arguments)
        assert example.bits(servers) == unbroken
