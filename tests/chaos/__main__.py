"""Splits the faults among worker processes, which each run one job after another, and reports."""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import statistics
import sys
import time
import traceback
from collections import defaultdict
from multiprocessing import connection

# Before NumPy loads: a process that forks should have no threads.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import chaos
from chaos.faults import FAULTS, TIMEOUT_S
from chaos.network_faults import NETWORK_FAULTS
from chaos.server_faults import SERVER_FAULTS, print_counts
from chaos.server_target import ServerTarget
from chaos.target import PEER_TIMEOUT_S, NetworkTarget, Target


def run_worker(kind, faults, seed, names, report, stop):
    """Reports each fault's name and delays, or else the report of a job that went wrong."""
    rng = random.Random(seed)
    while names and not stop.is_set():
        history, logs = [], io.StringIO()
        try:
            with contextlib.redirect_stderr(logs), kind(rng, history) as target:
                while names and target.is_large_enough() and not stop.is_set():
                    name = names.pop()
                    history.append(f"{name}, among {target.describe(target.job)}")
                    delays = faults[name](target)
                    target.settle()
                    report.send((name, delays))
        except Exception:
            failure = [f"A job of worker {seed} went wrong. Its history:", *history, ""]
            failure += [traceback.format_exc(), "Its ranks' stderr:", logs.getvalue()]
            report.send("\n".join(failure))
            return


def run(kind, faults, names, seed, jobs):
    """Returns the delays of each kind of fault, and the reports of failures."""
    fork = multiprocessing.get_context("fork")
    stop, workers = fork.Event(), {}
    for number in range(jobs):
        ours, theirs = fork.Pipe(duplex=False)
        with theirs:
            arguments = kind, faults, f"{seed}/{number}", names[number::jobs], theirs, stop
            workers[ours] = fork.Process(target=run_worker, args=arguments)
            workers[ours].start()

    delays, failures = defaultdict(list), []
    while workers:
        for reports in connection.wait(workers):
            try:
                report = reports.recv()
            except EOFError:
                workers.pop(reports).join()
                continue
            if isinstance(report, str):
                failures.append(report)
                stop.set()
                continue
            delays[report[0]].append(report[1])
            if (count := sum(map(len, delays.values()))) % 50 == 0:
                print(f"{count} faults", flush=True)
    return delays, failures


def print_table(delays):
    print("\nSeconds until the last survivor has its error, and from then until all have shrunk.")
    print(
        f"The peer timeout is {PEER_TIMEOUT_S} s, and in a long freeze the timeout {TIMEOUT_S} s.\n"
    )
    print("| Fault | Count | Error, median | Error, maximum | Shrink, median | Shrink, maximum |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in filter(delays.__contains__, FAULTS):
        columns = zip(*filter(None, delays[name]), strict=True)
        cells = [f"{pick(column):.2f}" for column in columns for pick in (statistics.median, max)]
        print("|", " | ".join([name, str(len(delays[name])), *(cells or ["-"] * 4)]), "|")
    print()


def main():
    parser = argparse.ArgumentParser("chaos", description=chaos.__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, help="how many, in all: 1000, or 500 with --servers")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument(
        "--jobs", type=int, help="how many run side by side: 6, or 4 with --servers"
    )
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--network", action="store_true", help="faults that must raise nothing")
    kinds.add_argument("--servers", action="store_true", help="faults of parameter servers")
    parser.add_argument("--only", nargs="+", metavar="FAULT")
    options = parser.parse_args()
    kind, faults = (NetworkTarget, NETWORK_FAULTS) if options.network else (Target, FAULTS)
    if options.servers:
        kind, faults = ServerTarget, SERVER_FAULTS
    options.faults = options.faults or (500 if options.servers else 1000)
    options.jobs = options.jobs or (4 if options.servers else 6)
    chosen = options.only or list(faults)
    if not set(chosen) <= set(faults):
        parser.error(f"choose from {', '.join(faults)}")
    if os.geteuid() != 0:
        parser.error("making network namespaces needs root")

    print(f"--faults {options.faults} --seed {options.seed} --jobs {options.jobs}", flush=True)
    names = [chosen[index % len(chosen)] for index in range(options.faults)]
    random.Random(options.seed).shuffle(names)
    began = time.monotonic()
    delays, failures = run(kind, faults, names, options.seed, options.jobs)

    if options.servers:
        print_counts(delays)
    elif not options.network:
        print_table(delays)
    survived = sum(map(len, delays.values()))
    if failures or survived < options.faults:
        print(*failures, sep="\n", flush=True)
        sys.exit(f"Seed {options.seed} failed, with {survived} faults survived")
    print(f"All {survived} faults were survived, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
