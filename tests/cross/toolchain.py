"""Builds for other platforms, with the Rust that `make test-cross` installs."""

import json
import os
import subprocess
from pathlib import Path

from harness.job import environment

ROOT = Path(__file__).parents[2]
RUST_BIN = ROOT / ".cache/rust/bin"
# All targets use one folder and one profile, and so share their build scripts and macros.
FOLDER = ROOT / "target/cross"
PROFILE = ["--profile", "cross"]


def run(*command, **settings):
    """Runs a command that must succeed, and returns its output. Keywords set its environment."""
    settings |= {"PATH": f"{RUST_BIN}:{os.environ['PATH']}", "CARGO_TARGET_DIR": FOLDER}
    env = environment(**settings)
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def cargo(verb, target, *options, **settings):
    """What cargo makes."""
    command = [RUST_BIN / "cargo", verb, "--locked", "--workspace", *PROFILE, "--target", target]
    lines = run(*command, "--message-format=json-render-diagnostics", *options, **settings)
    return [it for it in map(json.loads, lines.splitlines()) if it["reason"] == "compiler-artifact"]


def build(target, *options, **settings):
    """The programs that `cargo build` makes, by name."""
    made = cargo("build", target, *options, **settings)
    return {name_of(it): Path(it["executable"]) for it in made if it["executable"]}


def name_of(artifact):
    """Such as "bin oarlock" or "test kernels"."""
    return f"{artifact['target']['kind'][0]} {artifact['target']['name']}"
