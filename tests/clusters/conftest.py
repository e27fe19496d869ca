import os
import tempfile
from pathlib import Path

import pytest

from harness.cluster import Cluster


@pytest.fixture
def cluster():
    assert os.geteuid() == 0, "these tests make network namespaces, which needs root"
    # pytest's folders have paths too long for the launchers' Unix sockets.
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        yield cluster
        cluster.delete()
