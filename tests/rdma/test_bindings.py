"""The structs and constants that are declared by hand."""

import subprocess
from pathlib import Path


def test_the_c_compiler_agrees(verbs_headers):
    # All of the workspace, so that the build of `make test` serves.
    command = ["cargo", "test", "--workspace", "--locked", "--lib", "--", "--ignored", "c_compiler"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "the_c_compiler_agrees_on_every_layout_and_constant ... ok" in output
