"""Paddle's launcher on two hosts."""

import sys

from harness.cluster import PROBE, assert_job


def test_two_hosts_need_no_setting(cluster):
    (cluster.folder / "rank.py").write_text(PROBE)
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--master=10.77.0.1:29400"]
    launch += ["--nnodes=2", "--nproc_per_node=2"]
    launchers = [
        cluster.start(name, *launch, f"--rank={rank}", f"--log_dir={name}", "rank.py")
        for rank, name in enumerate(["node08", "node09"])
    ]
    for launcher in launchers:
        launcher.finish()
    logs = "".join(path.read_text() for path in cluster.folder.glob("node*/workerlog.*"))
    assert_job(logs, ["node08", "node08", "node09", "node09"])
