"""Whole scripts in fresh interpreters, started as users start them."""

import subprocess
import sys

from torch_ranks import LIMIT_S

NEVER_IMPORTS_OARLOCK = """
import os, pathlib, sys
import torch
import torch.distributed as dist

assert "oarlock" not in sys.modules
dist.init_process_group("oarlock")
x = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(x)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit("the first attempt fails, and leaves its keys in torchrun's store")
pathlib.Path(f"{dist.get_rank()}.out").write_text(f"{dist.get_backend()} {x}")
dist.destroy_process_group()
"""

LEAVES_CALLS_PENDING = """
import torch
import torch.distributed as dist

dist.init_process_group("oarlock")
rank, groups = dist.get_rank(), [dist.new_group(), dist.new_group()]
dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()
dist.all_reduce(torch.ones(3), group=groups[rank], async_op=True).get_future()
dist.irecv(torch.ones(3), 1 - rank).get_future()
dist.barrier()
"""


def run(script, folder, *launcher):
    (folder / "script.py").write_text(script)
    command = [sys.executable, "-m", *launcher, "script.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=2 * LIMIT_S)
    assert done.returncode == 0, done.stderr
    return done


def test_torchrun_finds_the_backend_with_no_import_and_restarts_it(tmp_path):
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run(NEVER_IMPORTS_OARLOCK, tmp_path, *torchrun, *loopback)
    assert [(tmp_path / f"{rank}.out").read_text() for rank in (0, 1)] == ["oarlock 3"] * 2


def test_a_script_that_ends_with_calls_pending_exits_cleanly(tmp_path):
    done = run(LEAVES_CALLS_PENDING, tmp_path, "oarlock", "run", "-n", "2", "--", sys.executable)
    assert "Traceback" not in done.stderr
