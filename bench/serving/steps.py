"""The time to pull a batch of rows and push their gradients, with plain SGD on the server."""

import itertools
import statistics
import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from comparison.shell import Unavailable
from comparison.tables import figure, markdown

from . import oarlock_server, paddle_server
from .oarlock_server import Log
from .rounds import Candidate, TimedRun, run_rounds, winning_settings
from .workload import PushHistory, Workload, keys_of

CANDIDATES = ("log", "queued", "always", "memory", "paddle")
STEPS, PADDLE_STEPS = 300, 96
# Drawn before a run of unknown length. One that outlasts them starts on them again.
STEPS_DRAWN = 1536
COMPACTION_TIMEOUT_S = 120


class Store:
    def __init__(
        self, work: Workload, stack: ExitStack, parent: Path | None, *options: str
    ) -> None:
        folder = parent and stack.enter_context(oarlock_server.scratch(parent))
        options += ("--dir", folder) if folder else ()
        server = stack.enter_context(oarlock_server.serving(*options))
        self.table = oarlock_server.filled_table(stack.enter_context(server.client()), work)
        self.work, self.history, self.log = work, PushHistory(work), folder and Log(folder)

    def timed_run(self, wait: bool) -> TimedRun:
        """With a log, what is timed is one whole cycle, in which each shard is compacted once."""
        table, log, gradients = self.table, self.log, self.work.gradients
        indices = self.work.draw(STEPS_DRAWN if log else STEPS)
        batches = itertools.cycle(keys_of(indices))
        clock, marks = [time.perf_counter()], [] if log else [0]
        while len(marks) < 2:
            keys = next(batches)
            table.pull(keys)
            # Even without waiting, the next pull is answered only after this is applied.
            table.push(keys, gradients, wait=wait)
            if log.has_cycled() if log else len(clock) == STEPS:
                marks.append(len(clock))
            clock.append(time.perf_counter())
            if log and clock[-1] - clock[0] > COMPACTION_TIMEOUT_S:
                raise Unavailable(f"no cycle of compaction ended in {COMPACTION_TIMEOUT_S} s")

        self.history.record(itertools.islice(itertools.cycle(indices), marks[1]))
        self.history.check(indices[: marks[1]], table.pull)
        if log:
            log.settle()
        each_s = [end - start for start, end in itertools.pairwise(clock[marks[0] :])]
        return TimedRun(sum(each_s), len(each_s), each_s, compactions=1 if log else 0)

    def candidate(self, title: str, wait: bool = True) -> Candidate:
        return Candidate(title, {"": partial(self.timed_run, wait)})


def paddle(work: Workload, stack: ExitStack, options: Namespace) -> Candidate:
    if not options.isolated:
        raise Unavailable(
            "Paddle listens on the host's outward address, and no private network could be made: "
            "run as root, or use --without paddle"
        )
    trainers = stack.enter_context(paddle_server.filled(work, dict(options.paddle)))
    history = PushHistory(work)

    def timed_run(trainer: paddle_server.Trainer) -> TimedRun:
        indices = work.draw(PADDLE_STEPS)
        history.record(indices)
        with trainer.awake():
            seconds = trainer.time_steps(keys_of(indices), work.gradients)
            history.check(indices, trainer.pull)
        return TimedRun(seconds, PADDLE_STEPS)

    settings = {name: partial(timed_run, trainer) for name, trainer in trainers.items()}
    return Candidate(f"Paddle {paddle_server.VERSION}, which has no log", settings)


def measure(work: Workload, options: Namespace) -> list[str]:
    with ExitStack() as stack:
        candidates = {}
        if options.only & {"log", "queued"}:
            store = Store(work, stack, options.dir)
            candidates["log"] = store.candidate("oarlock with `--dir`")
            candidates["queued"] = store.candidate(
                "oarlock with `--dir`, `push(wait=False)`", False
            )
        if "always" in options.only:
            store = Store(work, stack, options.dir, "--sync", "always")
            candidates["always"] = store.candidate("oarlock with `--dir` and `--sync always`")
        if "memory" in options.only:
            candidates["memory"] = Store(work, stack, None).candidate("oarlock without a folder")
        if "paddle" in options.only:
            candidates["paddle"] = paddle(work, stack, options)
        candidates = {name: each for name, each in candidates.items() if name in options.only}
        run_rounds(candidates, options.rounds)

    counts = {
        name: sum(timed_run.batches for timed_run in each.timed_runs)
        for name, each in candidates.items()
    }
    means = {
        name: sum(timed_run.seconds for timed_run in each.timed_runs) / counts[name]
        for name, each in candidates.items()
    }
    rows = []
    for name, candidate in candidates.items():
        each_s = [seconds for timed_run in candidate.timed_runs for seconds in timed_run.each_s]
        spread = [figure(1e3 * of(each_s)) if each_s else "" for of in (statistics.median, max)]
        compactions = sum(timed_run.compactions for timed_run in candidate.timed_runs) or ""
        row = [candidate.title, figure(1e3 * means[name]), *spread, counts[name], compactions]
        if "paddle" in means and name != "paddle":
            row.append(f"**{means['paddle'] / means[name]:.2f}x**")
        rows.append(list(map(str, row)))
    head = [f"Step of {work.batch:,} keys", "Mean, ms", "Median, ms", "Longest, ms", "Steps"]
    head += ["Compactions", *(["Speed-up over Paddle"] if "paddle" in means else [])]
    return [markdown(head, rows), *winning_settings(candidates)]
