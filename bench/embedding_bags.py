"""Times `EmbeddingBagCollection`, on a server with a log, beside tables in the trainer's process.

`fbgemm` is the lookup, backward pass and update of 26 tables. `dlrm` is a whole step of
examples/dlrm.py, with a server that is 1 ms away. The contenders take turns on the same batches,
each at its best settings, and must train alike.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from comparison.delay import delayed
from comparison.tables import figure, markdown

import oarlock.torch
from oarlock import ps

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import dlrm

TABLES, ROWS, DIM, KEYS, RATE, EPS = 26, 100_000, 32, 1024, 0.05, 1e-6
ROUND_TRIP_S = 0.001
# Steps in a turn, and the pause after it, in which idle threads stop spinning.
TURN, PAUSE_S = 10, 0.02
THREADS = sorted({1, torch.get_num_threads()})

# Takes a step on the batch of this number.
Step = Callable[[int], object]


def race(contenders: dict[str, Step], rounds: int) -> list[list[str]]:
    """A row for each. The first is the one to beat. A first round warms up, and does not count."""
    times: dict[tuple[str, int], list[float]] = {}
    for turn, (round_, threads) in enumerate(itertools.product(range(rounds + 1), THREADS)):
        torch.set_num_threads(threads)
        for name, step in contenders.items():
            for batch in range(turn * TURN, (turn + 1) * TURN):
                start = time.perf_counter()
                step(batch)
                if round_:
                    times.setdefault((name, threads), []).append(time.perf_counter() - start)
            time.sleep(PAUSE_S)
    rows, to_beat = [], None
    for name in contenders:
        medians = [statistics.median(times[name, it]) for it in THREADS]
        median, mean = min(medians), min(statistics.mean(times[name, it]) for it in THREADS)
        to_beat = to_beat or (median, mean)
        ratios = [f"**{to_beat[0] / median:.2f}x**", f"{to_beat[1] / mean:.2f}x"]
        rows.append([name, *(figure(1e3 * it) for it in medians), *ratios])
    return rows


def batch_count(rounds: int) -> int:
    return (rounds + 1) * len(THREADS) * TURN


def table_of(title: str, rows: list[list[str]]) -> str:
    times = [f"{it} thread{'s' * (it > 1)}, ms" for it in THREADS]
    return markdown([title, *times, "Speed", "Speed in the mean"], rows)


def first_rows(table: ps.SparseTable, count: int) -> torch.Tensor:
    """This makes them, so that the table has all its rows from the start, as a local one has."""
    return torch.from_numpy(table.pull(torch.arange(count)))


def check_rows(tables: Sequence[ps.SparseTable], local: Sequence[Any]) -> None:
    """The mean difference of the commonest keys' rows, relative to their mean size."""
    for table, weight in zip(tables, local, strict=True):
        expected = weight.detach()[:100]
        error = (first_rows(table, len(expected)) - expected).abs().mean() / expected.abs().mean()
        if not error <= 1e-4:
            sys.exit(f"the rows of {table.name} differ from the local ones by {error:.2%}")


def fbgemm_tables() -> torch.nn.Module:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, DIM, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * TABLES,
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )


def against_fbgemm(rounds: int) -> str:
    torch.manual_seed(0)
    # Zipf's law: the n-th key is n times as rare as the first. Each bag has one.
    batches = (ROWS ** torch.rand(batch_count(rounds), TABLES, KEYS)).long() - 1
    gradients = torch.randn(TABLES, KEYS, DIM)
    # Each gets its input and its output's gradient in its own layout.
    all_offsets, joined = torch.arange(TABLES * KEYS + 1), torch.cat(list(gradients), 1)
    offsets, separate = torch.arange(KEYS), list(gradients)

    with ps.connect() as client:
        options = {"optimizer": ps.Adagrad(RATE, eps=EPS), "init": ps.Normal(std=0.01)}
        tables = {f"t{it}": client.sparse_table(f"t{it}", DIM, **options) for it in range(TABLES)}
        inputs = [{it: (keys[at], offsets) for at, it in enumerate(tables)} for keys in batches]
        collection, fbgemm = oarlock.torch.EmbeddingBagCollection(tables), fbgemm_tables()
        optimizer = torch.optim.SGD(collection.parameters())
        for table, weight in zip(tables.values(), fbgemm.split_embedding_weights(), strict=True):
            weight.copy_(first_rows(table, ROWS))

        def step_fbgemm(batch: int) -> None:
            fbgemm(batches[batch].view(-1), all_offsets).backward(joined)

        def step_oarlock(batch: int) -> None:
            optimizer.zero_grad()
            torch.autograd.backward(list(collection(inputs[batch]).values()), separate)
            optimizer.step()

        contenders = {"FBGEMM, in the process": step_fbgemm, "oarlock, on a server": step_oarlock}
        rows = race(contenders, rounds)
        check_rows(list(tables.values()), fbgemm.split_embedding_weights())
    return table_of("Lookup, backward and update", rows)


def against_local_dlrm(rounds: int) -> str:
    batches = [dlrm.clicks(1 + it) for it in range(batch_count(rounds) + 1)]
    local = dlrm.Dlrm(dlrm.OwnEmbeddings())
    losses: list[list[float]] = []

    def trainer(model: dlrm.Dlrm, optimizers: list[Any], prefetches: bool = False) -> Step:
        losses.append(own := [])

        def step(batch: int) -> None:
            if prefetches:
                model.embeddings.prefetch(batches[batch + 1].bags)
            own.append(dlrm.train_a_step(model, optimizers, batches[batch]))

        return step

    def remote_trainer(client: ps.Client, prefetches: bool) -> Step:
        tables = dlrm.declare_tables(client, f"prefetches-{prefetches}")
        for name, layer in local.embeddings.items():
            tables[name].assign(torch.arange(len(layer.weight)), layer.weight.detach())
        model = dlrm.Dlrm(oarlock.torch.EmbeddingBagCollection(tables))
        return trainer(model, [torch.optim.Adam(model.parameters(), dlrm.DENSE_RATE)], prefetches)

    with (
        delayed(os.environ["OARLOCK_SERVERS"], ROUND_TRIP_S) as address,
        ps.connect(address, transport="tcp") as client,
    ):
        contenders = {
            "`nn.EmbeddingBag`, sparse": trainer(local, dlrm.own_optimizers(local)),
            "oarlock, 1 ms away": remote_trainer(client, prefetches=False),
            "The same with `prefetch`, a step stale": remote_trainer(client, prefetches=True),
        }
        probe = client.sparse_table("probe", DIM)
        rows, trips = race(contenders, rounds), []
        for _ in range(50):
            start = time.perf_counter()
            probe.pull([1])
            trips.append(time.perf_counter() - start)
    # Rounding errors grow in training, so the rows can't be compared. The last losses can.
    last = [statistics.mean(it[-TURN:]) for it in losses]
    if not all(abs(it / last[0] - 1) < 0.02 for it in last):
        sys.exit(f"the models end with different losses: {last}")
    trip = f"A pull of one key through the relay takes {figure(1e3 * statistics.median(trips))} ms."
    return f"{table_of('A DLRM step', rows)}\n\n{trip}"


def run_job(part: str, rounds: int) -> str:
    """Runs this file again, beside a new server."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        command = [sys.executable, "-m", "oarlock", "run", "-n", "1", "--servers", "1"]
        command += ["--server-dir", f"{folder}/servers", "--", sys.executable, __file__]
        command += ["--only", part, "--rounds", str(rounds), "--output", str(output)]
        variables = os.environ | {"OMP_NUM_THREADS": str(THREADS[-1])}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return output.read_text()


def main() -> None:
    parts = {"fbgemm": against_fbgemm, "dlrm": against_local_dlrm}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.output:
        arguments.output.write_text(parts[arguments.only](arguments.rounds))
        return
    for part in [arguments.only] if arguments.only else parts:
        print(run_job(part, arguments.rounds), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
