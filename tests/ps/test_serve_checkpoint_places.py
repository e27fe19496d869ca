"""`oarlock serve --checkpoints` with a folder. tests/system has S3."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import zlib

import numpy as np
import pytest

import oarlock
from harness.job import WAIT_LIMIT_S, environment
from harness.servers import OARLOCK
from oarlock import ps

KEYS = np.arange(50)


def declare(client):
    return client.sparse_table("users", dim=4, optimizer=ps.Sgd(lr=0.5))


def save_and_wipe_one(servers):
    with servers.connect() as client:
        declare(client).push(KEYS, np.ones((len(KEYS), 4), np.float32))
        client.save("a")
        rows = declare(client).pull(KEYS)
    servers[1].kill()
    shutil.rmtree(servers[1].folder)
    servers[1].start()
    return rows


def test_a_checkpoint_in_a_shared_folder_outlives_a_wiped_server(servers, tmp_path):
    two = servers(2, tmp_path, options=["--checkpoints", "~/my saves/"], HOME=tmp_path)
    rows = save_and_wipe_one(two)
    assert len(list((tmp_path / "my saves/a").iterdir())) == 2
    client = two.connect()
    client.load("a")
    np.testing.assert_array_equal(declare(client).pull(KEYS), rows)


def test_connecting_names_the_part_that_went_with_a_wiped_server(servers, tmp_path):
    two = servers(2, tmp_path)
    save_and_wipe_one(two)
    with pytest.raises(oarlock.Mismatch, match=r"no server has a/\w+-1-of-2.safetensors") as raised:
        two.connect()
    assert "load a checkpoint" not in str(raised.value)


def test_the_variable_reaches_the_servers_of_a_job(tmp_path):
    trainer = [sys.executable, "-c", "from oarlock import ps; ps.connect().save('a')"]
    command = [*OARLOCK, "run", "-n", "1", "--servers", "2", "--", *trainer]
    variables = environment(OARLOCK_CHECKPOINTS=tmp_path)
    subprocess.run(command, env=variables, check=True, timeout=WAIT_LIMIT_S)
    assert len(list(tmp_path.glob("a/*-of-2.safetensors"))) == 2


def test_only_abandoned_files_are_removed_from_a_shared_folder(servers, tmp_path):
    here = f"{zlib.crc32(socket.gethostname().encode()):08x}"
    names = (f"{here}-killed", f"{here}-live", "elsewhere-old", "elsewhere-new")
    _, live, old, new = files = [tmp_path / f".unfinished-{name}" for name in names]
    for file in files:
        file.touch()
    os.utime(old, (0, 0))
    with live.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        servers(OARLOCK_CHECKPOINTS=tmp_path).connect().save("a")
    assert set(tmp_path.glob(".*")) == {live, new}


@pytest.mark.parametrize(
    ("place", "words"),
    [("gs://models", "gs:// is not supported"), ("/dev/null/a", "could not keep checkpoints in")],
)
def test_a_place_that_cannot_be_used_is_refused_at_the_start(servers, place, words):
    assert words in servers(start=False, options=["--checkpoints", place])[0].fail_to_start()
