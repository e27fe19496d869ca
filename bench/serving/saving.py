"""How long pushes take while a checkpoint is saved, and how large the folder gets under pushes."""

import contextlib
import os
import statistics
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from comparison.tables import figure, markdown

from .oarlock_server import filled_table, scratch, serving
from .workload import PushHistory, Workload, keys_of

CANDIDATES = ("log",)
BATCHES = 256


def folder_bytes(folder: Path) -> int:
    """Without its checkpoints."""
    total = 0
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            total += entry.stat().st_size if entry.is_file() else 0
    return total


def measure(work: Workload, options: Namespace) -> list[str]:
    work = Workload(options.save_rows, work.dim, work.batch)
    history, indices = PushHistory(work), work.draw(BATCHES)
    batches, pushes_s, saves_s, largest = keys_of(indices), [], [], 0
    with (
        scratch(options.dir) as folder,
        serving("--dir", folder) as server,
        server.client() as client,
        server.client() as saver,
        ThreadPoolExecutor(1) as thread,
    ):
        table = filled_table(client, work)
        for _ in range(options.rounds):
            start, saving = time.perf_counter(), thread.submit(saver.save, "saved")
            while not saving.done():
                before = time.perf_counter()
                table.push(batches[len(pushes_s) % BATCHES], work.gradients)
                pushes_s.append(time.perf_counter() - before)
                largest = max(largest, folder_bytes(folder))
            saving.result()
            saves_s.append(time.perf_counter() - start)
        history.record(indices[it % BATCHES] for it in range(len(pushes_s)))
        history.check(indices[: len(pushes_s)], table.pull)
    rows = [
        ["The save, s", figure(statistics.median(saves_s))],
        [f"Median push of {work.batch:,} keys, ms", figure(1e3 * statistics.median(pushes_s))],
        [f"Longest of {len(pushes_s):,}, ms", figure(1e3 * max(pushes_s))],
        ["Largest folder, in tables", figure(largest / (work.rows * (16 + 4 * work.dim)))],
    ]
    return [markdown([f"Saving {work.rows / 1e6:g} million rows under pushes", ""], rows)]
