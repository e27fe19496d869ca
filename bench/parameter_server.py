"""Compares oarlock's parameter server with NumPy, Valkey and Paddle, and prints Markdown tables.

Everything is on one host, with one server and one client in Python. A speed-up below 1 is a loss.
Run it on an idle x86-64 Linux machine with micromamba and 12 GB of free memory.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

# A process with threads can't make a user namespace, and NumPy would start some.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from comparison import network, page
from comparison.shell import ROOT, Unavailable, say
from serving import growth, paddle_server, pulls, recovery, saving, steps, valkey
from serving.workload import Workload

PARTS = {
    "pull": ("Pull", pulls),
    "step": ("Pull and push", steps),
    "growth": ("Memory and stalls", growth),
    "saving": ("Pushes during a save", saving),
    "recovery": ("Save, load and restart", recovery),
}
CANDIDATES = list(dict.fromkeys(name for _, part in PARTS.values() for name in part.CANDIDATES))
PACKAGES = {
    "hiredis": (valkey.VALKEY, valkey.HIREDIS),
    "valkey": (valkey.VALKEY, valkey.HIREDIS),
    "paddle": (paddle_server.JEMALLOC, paddle_server.PADDLE),
}


def count(text: str) -> int:
    number = int(float(text))
    if number < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=")
    return name, value


def parse_options() -> argparse.Namespace:
    menu = "\n".join(f"  {name:12}{' '.join(part.CANDIDATES)}" for name, (_, part) in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts, and their candidates:\n{menu}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option, candidates = (
        parser.add_argument,
        {"nargs": "+", "choices": CANDIDATES, "metavar": "CANDIDATE"},
    )
    option("parts", nargs="*", metavar="part", help="default: all")
    option("--only", **candidates, default=CANDIDATES, help="default: all")
    option("--without", **candidates, default=[])
    option("--rows", type=count, default=5_000_000, help="default: 5e6")
    option("--grow-to", type=count, default=50_000_000, metavar="ROWS", help="default: 5e7")
    option("--save-rows", type=count, default=10_000_000, metavar="ROWS", help="default: 1e7")
    option("--dim", type=count, default=16, help="floats in a row; default: 16")
    option("--batch", type=count, default=16_384, help="keys in a request; default: 16384")
    option("--rounds", type=count, default=4, help="default: 4, and three times that for pulls")
    option("--dir", type=Path, default=ROOT / ".cache", help="on the disk to use; default: .cache")
    option(
        "--paddle",
        type=assignment,
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="`shards`, or a flag of Paddle's",
    )
    option("--save", action="store_true", help="update the tables in docs/performance.md")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is no part: choose from {', '.join(PARTS)}")
    options.only = set(options.only) - set(options.without)
    options.parts = [
        name for name in options.parts or PARTS if options.only & set(PARTS[name][1].CANDIDATES)
    ]
    if not options.parts:
        parser.error("those parts have none of those candidates: --help lists them")
    if sys.platform != "linux":
        parser.error("the peers and the reading of memory are set up for Linux only")
    return options


def main() -> None:
    options = parse_options()

    def publish(name: str, title: str, body: str) -> None:
        print(f"## {title}\n\n{body}\n", flush=True)
        if options.save:
            page.save(f"ps_{name}", title, body)

    candidates = {
        name for part in options.parts for name in PARTS[part][1].CANDIDATES
    } & options.only
    packages = {each.name: each for name in sorted(candidates) for each in PACKAGES.get(name, ())}
    for package in packages.values():
        package.install()
    options.isolated = network.isolate()
    publish("machine", "Machine", page.machine(packages.values(), "NumPy", "numpy"))

    work, missing = Workload(options.rows, options.dim, options.batch), False
    for name in options.parts:
        title, part = PARTS[name]
        start, busy_before = time.monotonic(), page.busy_cpus()
        try:
            paragraphs = part.measure(work, options)
        except Unavailable as cause:
            print(f"## {title}\n\nNot measured: {cause}.\n", flush=True)
            missing = True
            continue
        if max(busy_before, page.busy_cpus()) > 0.5:
            paragraphs.append("**Other programs were running: do not trust these figures.**")
        publish(name, title, "\n\n".join(paragraphs))
        say(f"{name} took {time.monotonic() - start:.0f} s\n")
    sys.exit(missing)


if __name__ == "__main__":
    # So that the servers are ended then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
