"""Paddle's launcher on two hosts."""

import sys

from harness.cluster import PROBE, assert_job

SUMS_IN_PADDLE = """
import oarlock.paddle, paddle
oarlock.paddle.init_parallel_env()
x = paddle.to_tensor(paddle.distributed.get_rank())
paddle.distributed.all_reduce(x)
assert int(x) == 3
"""


def test_two_hosts_need_no_setting(cluster):
    (cluster.folder / "rank.py").write_text(SUMS_IN_PADDLE + PROBE)
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--master=10.77.0.1:29400"]
    launchers = []
    for rank, (name, count) in enumerate([("node08", 2), ("node09", 1)]):
        place = ["--nnodes=2", f"--rank={rank}", f"--nproc_per_node={count}", f"--log_dir={name}"]
        launchers.append(cluster.start(name, *launch, *place, "rank.py"))
    for launcher in launchers:
        launcher.finish()
    logs = "".join(path.read_text() for path in cluster.folder.glob("node*/workerlog.*"))
    assert_job(logs, ["node08", "node08", "node09"])
