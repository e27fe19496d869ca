"""Jobs in tight places: few descriptors, forbidden system calls, and an awkward TMPDIR."""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys

import pytest

from harness import operations
from harness.job import PATIENCE_S, environment

# With no NumPy, 128 of these start in seconds.
SUMS_ON_EACH_TRANSPORT = """
import array
import oarlock

for transport in "shm", "tcp":
    with oarlock.init(transport=transport) as comm:
        for count in 1, 20_000:
            x = array.array("i", [comm.rank + 1]) * count
            comm.all_reduce(x)
            assert x == array.array("i", [comm.size * (comm.size + 1) // 2]) * count
        print("summed over", comm._transport)
"""


def assert_sums(size, *prefix, **settings):
    launcher = [sys.executable, "-m", "oarlock", "run", "-n", str(size), "--"]
    done = subprocess.run(
        [*launcher, *prefix, sys.executable, "-c", SUMS_ON_EACH_TRANSPORT],
        env=environment(OARLOCK_TIMEOUT=PATIENCE_S, **settings),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(f"summed over {path}") for path in ("shm", "tcp")] == [size] * 2


def test_128_ranks_join_and_reduce_with_256_descriptors_each():
    assert_sums(128, "prlimit", "--nofile=256:256")


def test_a_long_tmpdir_with_a_space_does_no_harm(tmp_path):
    """ompi#2956"""
    folder = tmp_path / "a long name".ljust(150, "e")
    folder.mkdir()
    assert_sums(2, TMPDIR=folder)
    assert not any(folder.iterdir())


def refuse_cross_process_copies(_):
    """Installs a seccomp filter such as a container has."""
    readv, writev = {"x86_64": (310, 311), "aarch64": (270, 271)}[platform.machine()]
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF_0000, 0x0005_0000 | errno.EPERM
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, readv),
        (jump_if_equal, 1, 0, writev),
        (answer, 0, 0, allow),
        (answer, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(set_no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, filter_mode, program, 0, 0) == 0
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1
    assert ctypes.get_errno() == errno.EPERM


@pytest.mark.parametrize("confined", [[1], [0, 1]], ids=["one", "both"])
def test_ranks_share_memory_where_process_vm_readv_is_refused(spawn, confined):
    """ompi#4948"""
    job = spawn(2)
    job.only(*confined).run(refuse_cross_process_copies)
    assert job.join().run(lambda comm: comm._transport) == ["shm"] * 2
    job.run(lambda comm: operations.check_styles(comm, counts=[5, 1_000_000]))
