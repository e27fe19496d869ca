"""`oarlock serve --checkpoints s3://...`, against a real S3 server.

For its first 15 s that server makes writes wait, so the tests that need none come first.
"""

import collections
import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from s3_store import KEY, SECRET, Proxy, Store, refusal

import oarlock
from harness.job import WAIT_LIMIT_S, environment, free_port
from harness.servers import Servers
from oarlock import ps

BUCKET = "models"
# With its optimizer's state, this is over the 16 MiB of one piece of an upload.
LARGE_ROWS = 36_000
NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with contextlib.closing(Store(folder)) as store:
        store.await_bucket(BUCKET)
        yield store
    shutil.rmtree(folder)


@pytest.fixture
def proxy(store):
    with Proxy(store) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def servers(store, prefix, tmp_path, monkeypatch):
    """Starts servers that know only this store, whatever account or proxy the machine has."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    defaults = {
        "HOME": tmp_path,
        "OARLOCK_CHECKPOINTS": f"s3://{BUCKET}/{prefix}",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }
    with contextlib.ExitStack() as started:
        yield lambda *args, **given: started.enter_context(Servers(*args, **defaults | given))


def declare(client):
    return client.sparse_table("users", dim=64, optimizer=ps.Adagrad(lr=0.1))


def train(client, rows=100):
    table, keys = declare(client), np.arange(rows)
    table.push(keys, np.random.default_rng(0).standard_normal((rows, 64), np.float32))
    return table.pull(keys)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"OARLOCK_CHECKPOINTS": "s3://modles"}, 'There is no bucket "modles"'),
        ({"OARLOCK_CHECKPOINTS": f"s3://{KEY}:{SECRET}@models"}, "holds no keys"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "Check AWS_ACCESS_KEY_ID"),
        ({"AWS_SECRET_ACCESS_KEY": SECRET + "x"}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": ""}, "AWS_ACCESS_KEY_ID is not"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "http://HOST:PORT"),
        (NO_KEYS, "there are no credentials"),
    ],
)
def test_a_bad_setting_stops_the_server_at_its_start(servers, settings, words):
    said = servers(start=False, **settings)[0].fail_to_start()
    assert words in said
    assert SECRET not in said


def test_a_store_out_of_reach_does_not_stop_training(servers):
    url = f"http://127.0.0.1:{free_port()}"
    one = servers(AWS_ENDPOINT_URL=url)
    assert f"{url} can't be reached" in one[0].stderr()
    assert train(one.connect()).any()


def test_a_token_is_sent_and_never_shown(servers, proxy):
    paths = []

    def echo(method, path, forward):
        paths.append(path)
        return refusal(400, "ExpiredToken", f"FwoGZX/token in {path}")

    proxy.answer = echo
    [server] = servers(start=False, AWS_ENDPOINT_URL=proxy.url, AWS_SESSION_TOKEN="FwoGZX/token")
    said = server.fail_to_start()
    assert "X-Amz-Security-Token=FwoGZX%2Ftoken" in paths[0]
    assert "Renew the credentials" in said
    assert not re.search("FwoGZX|X-Amz", said)


def test_a_bucket_in_another_region_is_explained(servers, proxy):
    proxy.answer = lambda *_: (301, [("x-amz-bucket-region", "eu-west-1")], b"")
    [server] = servers(start=False, AWS_ENDPOINT_URL=proxy.url)
    assert "Set AWS_REGION=eu-west-1" in server.fail_to_start()


def test_a_checkpoint_is_found_after_a_page_of_other_objects(servers, store):
    store.request("PUT", "/crowded")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: store.request("PUT", f"/crowded/a/{at}", b""), range(1001)))
    client = servers(OARLOCK_CHECKPOINTS="s3://crowded").connect()
    client.save("z")
    assert client.checkpoints() == ["z"]


def test_a_checkpoint_outlives_a_wiped_server_and_trains_on(servers, store, prefix, tmp_path):
    options = ["--checkpoints", f" s3://{BUCKET}/{prefix}/my run+é/ "]
    two = servers(2, tmp_path, options=options)
    with two.connect() as client:
        train(client, 2 * LARGE_ROWS)
        client.save("a", meta=b"epoch 3")
        expected = train(client, 2 * LARGE_ROWS)
    assert len(store.keys(BUCKET, f"{prefix}/my run+é/a/")) == 2
    assert not list(tmp_path.rglob("*.safetensors"))

    two[1].kill()
    shutil.rmtree(two[1].folder)
    two[1].start()
    client = two.connect()
    assert client.load("a") == b"epoch 3"
    np.testing.assert_array_equal(train(client, 2 * LARGE_ROWS), expected)


def test_servers_without_dir_save_parts_that_load_from_a_folder(servers, store, prefix, tmp_path):
    client = servers(2).connect()
    client.save("a")
    expected = train(client)
    client.save("a")
    keys = store.keys(BUCKET, prefix)
    assert len(keys) == 2
    for key in keys:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(store.request("GET", f"/{BUCKET}/{key}"))
    client.delete_checkpoint("a")
    assert store.keys(BUCKET, prefix) == []

    other = servers(1, tmp_path, OARLOCK_CHECKPOINTS=tmp_path / prefix).connect()
    other.load("a")
    np.testing.assert_array_equal(declare(other).pull(np.arange(100)), expected)


def test_a_damaged_object_is_named(servers, store, prefix, tmp_path):
    client = servers(1, tmp_path).connect()
    train(client)
    client.save("a")
    [key] = store.keys(BUCKET, prefix)
    store.request("PUT", f"/{BUCKET}/{key}", store.request("GET", f"/{BUCKET}/{key}")[:-1])
    with pytest.raises(oarlock.Error, match=f"s3://{BUCKET}/{key} is damaged"):
        client.load("a")


def test_https_needs_a_trusted_certificate(servers, store):
    [server] = one = servers(start=False, AWS_ENDPOINT_URL=f"https://127.0.0.1:{store.tls_port}")
    assert "AWS_CA_BUNDLE" in server.fail_to_start()
    server.settings["AWS_CA_BUNDLE"] = store.certificate
    server.start()
    client = one.connect()
    client.save("a")
    assert client.checkpoints() == ["a"]


def test_keys_come_from_a_profile_and_are_read_again(servers, tmp_path):
    file = tmp_path / ".aws/credentials"
    file.parent.mkdir()
    profile = f"[jobs]\naws_access_key_id = {KEY}\naws_secret_access_key = "
    file.write_text(profile + SECRET)
    client = servers(AWS_PROFILE="jobs", **NO_KEYS).connect()
    file.write_text(profile + "outdated")
    with pytest.raises(oarlock.Error, match="SignatureDoesNotMatch"):
        client.save("a")
    file.write_text(profile + SECRET)
    client.save("a")


def test_requests_are_repeated_after_errors_and_lost_answers(servers, proxy, tmp_path):
    client, counts = (
        servers(1, tmp_path, AWS_ENDPOINT_URL=proxy.url).connect(),
        collections.Counter(),
    )

    def fail_twice(method, path, forward):
        kind = method, "uploadId" in path, ".safetensors" in path
        counts[kind] += 1
        if counts[kind] == 1:
            return refusal(200, "InternalError") if method == "POST" else refusal(503, "SlowDown")
        answer = forward()
        return None if counts[kind] == 2 and "uploads=" not in path else answer

    expected = train(client, LARGE_ROWS)
    proxy.answer = fail_twice
    client.save("a")
    train(client)
    client.load("a")
    assert counts["POST", True, True] == 3
    np.testing.assert_array_equal(declare(client).pull(np.arange(LARGE_ROWS)), expected)


def test_a_failed_upload_is_aborted_and_the_earlier_save_stays(servers, store, proxy, prefix):
    client = servers(AWS_ENDPOINT_URL=proxy.url).connect()
    client.save("a")
    before = store.keys(BUCKET, prefix)
    train(client, LARGE_ROWS)
    denied = refusal(403, "AccessDenied")
    proxy.answer = lambda _, path, forward: denied if "partNumber=2" in path else forward()
    with pytest.raises(oarlock.Error, match=f"could not write s3://{BUCKET}/{prefix}/a/.*Denied"):
        client.save("a")
    assert store.keys(BUCKET, prefix) == before
    assert not [key for key in store.unfinished_uploads(BUCKET) if prefix in key]


def test_a_server_stops_amid_an_upload_that_hangs(servers, proxy):
    one = servers(AWS_ENDPOINT_URL=proxy.url)
    is_hanging, is_over, is_aborted = (threading.Event() for _ in range(3))

    def hang(method, path, forward):
        if method == "PUT":
            is_hanging.set()
            is_over.wait()
            return None
        if method == "DELETE" and "uploadId" in path:
            is_aborted.set()
        return forward()

    with one.connect() as client:
        train(client, LARGE_ROWS)
    proxy.answer = hang
    save = [sys.executable, "-c", "from oarlock import ps; ps.connect().save('a')"]
    with subprocess.Popen(save, env=environment(**one.variables)) as saving:
        try:
            assert is_hanging.wait(WAIT_LIMIT_S)
            one.stop()
        finally:
            is_over.set()
            saving.kill()
    assert is_aborted.wait(WAIT_LIMIT_S)
