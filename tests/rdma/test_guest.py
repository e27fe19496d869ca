"""The collective suite and the tests in guest/, on real verbs in an emulated machine."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.job import environment

HERE = Path(__file__).parent
SUITE = ["operations", "values", "messages", "reproducible", "shared", "split", "work"]
# These need more ranks or bytes than the guest has time for.
TOO_LARGE = ["gibibytes", "outlives_its_parents", "rdma-5", "rdma-8", "all-5", "one-5", "sliced-5"]
LIMIT_S = 1200


@pytest.mark.timeout(LIMIT_S + 300)
def test_all_passes_on_soft_roce(verbs_headers, tmp_path, capsys):
    strict = tmp_path / "strict_verbs.so"
    build = ["cc", "-O1", "-shared", "-fPIC", "-o", strict, HERE / "strict_verbs.c"]
    subprocess.run([*build, "-Wl,--no-as-needed", "-libverbs"], check=True)

    settings = environment(SOFTROCE_GUEST=1, SOFTROCE_DEVICES=4, SOFTROCE_TIMEOUT=LIMIT_S)
    settings |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # A second CPU costs the host more than it gains the guest.
    settings.setdefault("SOFTROCE_CPUS", "1")
    wanted = " and not ".join(["rdma", *TOO_LARGE])
    files = [*(HERE.parent / f"test_{name}.py" for name in SUITE), HERE / "guest"]
    tests = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-k", wanted, *files]
    # The guest would take long to compile them.
    subprocess.run([*tests, "--collect-only"], env=settings, check=True)
    with capsys.disabled():
        command = [HERE / "softroce-vm", "env", f"LD_PRELOAD={strict}", *tests]
        assert subprocess.run(command, env=settings).returncode == 0
