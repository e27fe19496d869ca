"""With no `--memory-limit`, a server keeps to its cgroup's, and the kernel never has to kill it."""

import secrets
from pathlib import Path

import numpy as np
import pytest

import oarlock
from harness.servers import Servers
from harness.tables import KEYS, count, counted, counters, push_at_once

MIB = 1 << 20


@pytest.fixture
def group(tmp_path):
    """One server, in a new cgroup of 160 MiB."""
    lines = [it.split(":", 2) for it in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in lines}
    if "memory" in own:
        parent, limit = Path(f"/sys/fs/cgroup/memory{own['memory']}"), "memory.limit_in_bytes"
    else:
        # In version 2, a cgroup that has processes can't limit its children.
        parent, limit = Path("/sys/fs/cgroup"), "memory.max"
    cgroup = parent / f"oarlock-{secrets.token_hex(4)}"
    cgroup.mkdir()
    try:
        (cgroup / limit).write_text(str(160 * MIB))
        enter = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"]
        with Servers(1, tmp_path, prefix=enter, options=["--threads", 2]) as group:
            yield group
    finally:
        cgroup.rmdir()


def test_large_pushes_wait_their_turn(group):
    push_at_once(group, client_count=12, size_bytes=24 * MIB)
    assert group[0].process.poll() is None


def test_new_rows_are_refused_in_time_and_the_old_train_on(group):
    table, accepted = counters(group.connect(), dim=256), 0
    with pytest.raises(oarlock.Error, match="memory") as refusal:
        for batch in np.arange(1000, 201_000, dtype=np.uint64).reshape(-1, 2000):
            count(table, np.concatenate([KEYS, batch]))
            accepted += 1
    assert type(refusal.value) is oarlock.Error and group[0].process.poll() is None
    group.restart()
    count(table)
    assert counted(table) == accepted + 1 > 1
