"""The DLRM example, on two trainers and two servers, and alone."""

import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

from torch_ranks import run_ranks

from harness.servers import Servers

EXAMPLE = Path(__file__).parents[2] / "examples/dlrm.py"


def area_under_the_curve(folder, ranks, variables, *arguments):
    def body(rank):
        os.environ.update(variables)
        sys.argv = [EXAMPLE.name, "--steps", "30", *arguments]
        with open(folder / f"{rank}.out", "w") as output, redirect_stdout(output):
            runpy.run_path(str(EXAMPLE), run_name="__main__")

    run_ranks(ranks, body, backend=None)
    return float(re.search(r"AUC ([\d.]+)", (folder / "0.out").read_text())[1])


def test_it_learns_on_servers_as_well_as_alone(tmp_path):
    with Servers(2) as servers:
        on_servers = area_under_the_curve(tmp_path, 2, servers.variables)
    alone = area_under_the_curve(tmp_path, 1, {}, "--alone")
    assert on_servers > 0.75
    assert abs(on_servers - alone) < 0.02
