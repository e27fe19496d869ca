"""The time to read a batch of rows."""

import math
import mmap
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
from comparison.tables import figure, markdown

from . import oarlock_server, valkey
from .turns import Entrant, Turn, race, winning_settings
from .workload import Workload, keys_of

ENTRANTS = ("numpy", "shm", "prefetch", "tcp", "hiredis", "valkey")
BATCHES, VALKEY_BATCHES = 200, 12
# The ratios' columns, by entrant.
PEERS = {"numpy": "`numpy.take`", "hiredis": "MGET, hiredis", "valkey": "MGET, NumPy"}

# Given batches, yields the rows of each.
Reader = Callable[[np.ndarray], Iterator[np.ndarray]]


def turn(work: Workload, read: Reader, count: int = BATCHES, names=keys_of) -> Turn:
    indices = work.draw(count)
    batches = names(indices)
    start = time.perf_counter()
    for rows in read(batches):  # noqa: B007
        pass
    seconds = time.perf_counter() - start
    work.check(indices[-1], rows)
    return Turn(seconds, count)


def aligned(rows: int, dim: int) -> np.ndarray:
    """On huge pages. With NumPy's own alignment, a row of 64 bytes would span two cache lines."""
    memory = mmap.mmap(-1, rows * dim * 4, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(rows, dim)


def local(work: Workload) -> Entrant:
    array, out = aligned(work.rows, work.dim), aligned(work.batch, work.dim)
    for indices in work.spans():
        array[indices] = work.values_of(indices)
    forms = {
        "a new result": partial(array.take, axis=0),
        '`out` and `mode="clip"`': partial(array.take, axis=0, out=out, mode="clip"),
        '`out` and `mode="wrap"`': partial(array.take, axis=0, out=out, mode="wrap"),
    }
    settings = {
        name: partial(turn, work, partial(map, form), names=np.asarray)
        for name, form in forms.items()
    }
    return Entrant("`numpy.take` on a local array", settings)


def prefetching(table, batches: np.ndarray) -> Iterator[np.ndarray]:
    """Asks for each batch before it waits for the one before."""
    under_way = table.pull(batches[0], wait=False)
    for keys in batches[1:]:
        earlier, under_way = under_way, table.pull(keys, wait=False)
        yield earlier.wait()
    yield under_way.wait()


def oarlock(work: Workload, stack: ExitStack) -> dict[str, Entrant]:
    server = stack.enter_context(oarlock_server.serving())
    near = oarlock_server.filled_table(stack.enter_context(server.client()), work)
    far = stack.enter_context(server.client("tcp")).table(near.name)
    readers = {
        "shm": ("oarlock, shared memory", partial(map, near.pull)),
        "prefetch": ("oarlock, shared memory, one batch prefetched", partial(prefetching, near)),
        "tcp": ("oarlock, TCP", partial(map, far.pull)),
    }
    return {
        name: Entrant(title, {"": partial(turn, work, read)})
        for name, (title, read) in readers.items()
    }


def mget(work: Workload, stack: ExitStack) -> dict[str, Entrant]:
    client = stack.enter_context(valkey.filled(work))
    tried = [(math.gcd(size, work.batch), threads) for size, threads in valkey.SETTINGS]

    def take_turn(pull, size: int, threads: int) -> Turn:
        client.configure(size, threads)
        taken = turn(work, partial(map, partial(pull, size)), VALKEY_BATCHES)
        # Or they might spin through the next entrant's turn.
        client.configure(size, 1)
        return taken

    def settings(pull) -> dict[str, Callable[[], Turn]]:
        return {
            f"{size} keys to an MGET, `io-threads {threads}`": partial(
                take_turn, pull, size, threads
            )
            for size, threads in tried
        }

    return {
        "hiredis": Entrant("Valkey, MGET through hiredis", settings(client.pull_with_hiredis)),
        "valkey": Entrant("Valkey, MGET coded with NumPy", settings(client.pull_with_numpy)),
    }


def measure(work: Workload, options: Namespace) -> list[str]:
    with ExitStack() as stack:
        entrants = {}
        if "numpy" in options.only:
            entrants["numpy"] = local(work)
        if options.only & {"shm", "prefetch", "tcp"}:
            entrants |= oarlock(work, stack)
        if options.only & {"hiredis", "valkey"}:
            entrants |= mget(work, stack)
        entrants = {name: each for name, each in entrants.items() if name in options.only}
        # Its turns are short, so it can afford more.
        race(entrants, 3 * options.rounds)

    times = {
        name: statistics.median(turn.mean_s for turn in each.turns)
        for name, each in entrants.items()
    }
    peers = [name for name in PEERS if name in times]
    rows = [
        [
            entrants[name].title,
            figure(1e3 * seconds),
            figure(work.batch / seconds / 1e6),
            *(f"**{times[peer] / seconds:.2f}x**" for peer in peers if name not in PEERS),
        ]
        for name, seconds in times.items()
    ]
    ratios = [f"Speed-up over {PEERS[peer]}" for peer in peers]
    head = [f"Pull of {work.batch:,} keys", "Milliseconds", "Million rows a second", *ratios]
    return [markdown(head, rows), *winning_settings(entrants)]
