"""What only Linux has: system call filters, holes in shared memory, and adopted orphans."""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import operations
from harness.faults import assert_shrinks_to
from harness.job import PATIENCE_S, environment

NATIVE = {"OARLOCK_PORTABLE": 0}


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


def shared_bytes():
    """The memory behind the shared files that this process has open."""
    files = [path for path in Path("/proc/self/fd").iterdir() if "memfd" in str(path.resolve())]
    return sum(path.stat().st_blocks * 512 for path in files)


def test_a_freed_array_gives_its_memory_back_although_a_peer_has_mapped_it(spawn):
    def check(comm):
        x = comm.empty(64 << 20, "uint8")
        comm.all_reduce(x)
        assert shared_bytes() > 120 << 20
        comm.barrier()
        del x
        comm.barrier()
        assert shared_bytes() < 16 << 20

    spawn(2, **NATIVE).join().run(check)


def test_survivors_free_the_shared_memory_that_a_dead_rank_used(spawn):
    job = spawn(4, **NATIVE).join()
    job.run(lambda comm: comm.all_reduce(np.ones(4_000_000)))
    used = job[0].run(lambda _: shared_bytes())
    job[3].kill()
    assert_shrinks_to(job.without(3))
    assert job[0].run(lambda _: shared_bytes()) < used / 2


def test_a_daemon_that_has_left_its_parent_and_its_session_ends_with_the_job():
    daemon = "(setsid sh -c 'echo $$; exec sleep 300' &) | head -n 1"
    command = [sys.executable, "-m", "oarlock", "run", "-n", "2", "--no-label", "sh", "-c", daemon]
    pids = subprocess.check_output(command, env=environment(**NATIVE), timeout=PATIENCE_S).split()
    assert [psutil.pid_exists(int(pid)) for pid in pids] == [False] * 2
