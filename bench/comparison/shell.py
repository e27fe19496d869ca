"""Running other programs."""

import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

Command = tuple[str | Path, ...]


class Unavailable(Exception):
    """Something could not be installed or run. The message says why, in one line."""


def run(command: Command, *, timeout_s: float = 1800, cwd: Path = ROOT) -> str:
    """Returns the program's output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except FileNotFoundError:
        raise Unavailable(f"{Path(words[0]).name} is not installed") from None
    except subprocess.TimeoutExpired:
        say(f"timed out: {shlex.join(words)}")
        raise Unavailable(f"it did not finish in {timeout_s:.0f} s") from None
    if done.returncode != 0:
        last_lines = (done.stdout + done.stderr).splitlines()[-20:]
        say("\n    ".join([f"failed: {shlex.join(words)}", *last_lines]))
        raise Unavailable(f"it failed with status {done.returncode}")
    return done.stdout


def env(variables: Mapping[str, object]) -> Command:
    """A prefix that sets variables."""
    return ("env", *(f"{name}={value}" for name, value in variables.items()))


def say(message: str) -> None:
    """Reports progress, apart from the results."""
    print(message, file=sys.stderr, flush=True)
