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
from .turns import Entrant, Turn, race, winning_settings
from .workload import Ledger, Workload, keys_of

ENTRANTS = ("log", "queued", "always", "memory", "paddle")
STEPS, PADDLE_STEPS = 300, 96
# Drawn before a turn of unknown length. One that outlasts them starts on them again.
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
        self.work, self.ledger, self.log = work, Ledger(work), folder and Log(folder)

    def turn(self, wait: bool) -> Turn:
        """With a log, what is timed is one whole cycle, from a compaction's end to the next's."""
        table, log, gradients = self.table, self.log, self.work.gradients
        indices = self.work.draw(STEPS_DRAWN if log else STEPS)
        batches = itertools.cycle(keys_of(indices))
        clock, marks = [time.perf_counter()], [] if log else [0]
        while len(marks) < 2:
            keys = next(batches)
            table.pull(keys)
            # Even without waiting, the next pull is answered only after this is applied.
            table.push(keys, gradients, wait=wait)
            if log.was_replaced() if log else len(clock) == STEPS:
                marks.append(len(clock))
            clock.append(time.perf_counter())
            if log and clock[-1] - clock[0] > COMPACTION_TIMEOUT_S:
                raise Unavailable(f"no cycle of compaction ended in {COMPACTION_TIMEOUT_S} s")

        self.ledger.record(itertools.islice(itertools.cycle(indices), marks[1]))
        self.ledger.check(indices[: marks[1]], table.pull)
        if log:
            log.settle()
        each_s = [end - start for start, end in itertools.pairwise(clock[marks[0] :])]
        return Turn(sum(each_s), len(each_s), each_s, compactions=1 if log else 0)

    def entrant(self, title: str, wait: bool = True) -> Entrant:
        return Entrant(title, {"": partial(self.turn, wait)})


def paddle(work: Workload, stack: ExitStack, options: Namespace) -> Entrant:
    if not options.isolated:
        raise Unavailable(
            "Paddle listens on the host's outward address, and no private network could be made: "
            "run as root, or use --without paddle"
        )
    trainers = stack.enter_context(paddle_server.filled(work, dict(options.paddle)))
    ledger = Ledger(work)

    def turn(trainer: paddle_server.Trainer) -> Turn:
        indices = work.draw(PADDLE_STEPS)
        ledger.record(indices)
        with trainer.awake():
            seconds = trainer.time_steps(keys_of(indices), work.gradients)
            ledger.check(indices, trainer.pull)
        return Turn(seconds, PADDLE_STEPS)

    settings = {name: partial(turn, trainer) for name, trainer in trainers.items()}
    return Entrant(f"Paddle {paddle_server.VERSION}, which has no log", settings)


def measure(work: Workload, options: Namespace) -> list[str]:
    with ExitStack() as stack:
        entrants = {}
        if options.only & {"log", "queued"}:
            store = Store(work, stack, options.dir)
            entrants["log"] = store.entrant("oarlock with `--dir`")
            entrants["queued"] = store.entrant("oarlock with `--dir`, `push(wait=False)`", False)
        if "always" in options.only:
            store = Store(work, stack, options.dir, "--sync", "always")
            entrants["always"] = store.entrant("oarlock with `--dir` and `--sync always`")
        if "memory" in options.only:
            entrants["memory"] = Store(work, stack, None).entrant("oarlock without a folder")
        if "paddle" in options.only:
            entrants["paddle"] = paddle(work, stack, options)
        entrants = {name: each for name, each in entrants.items() if name in options.only}
        race(entrants, options.rounds)

    counts = {name: sum(turn.batches for turn in each.turns) for name, each in entrants.items()}
    means = {
        name: sum(turn.seconds for turn in each.turns) / counts[name]
        for name, each in entrants.items()
    }
    rows = []
    for name, entrant in entrants.items():
        each_s = [seconds for turn in entrant.turns for seconds in turn.each_s]
        spread = [figure(1e3 * of(each_s)) if each_s else "" for of in (statistics.median, max)]
        compactions = sum(turn.compactions for turn in entrant.turns) or ""
        row = [entrant.title, figure(1e3 * means[name]), *spread, counts[name], compactions]
        if "paddle" in means and name != "paddle":
            row.append(f"**{means['paddle'] / means[name]:.2f}x**")
        rows.append(list(map(str, row)))
    head = [f"Step of {work.batch:,} keys", "Mean, ms", "Median, ms", "Longest, ms", "Steps"]
    head += ["Compactions", *(["Speed-up over Paddle"] if "paddle" in means else [])]
    return [markdown(head, rows), *winning_settings(entrants)]
