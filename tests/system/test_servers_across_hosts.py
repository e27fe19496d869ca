"""Parameter servers on hosts of their own, and on a disk that really fills up."""

import contextlib
import re
import subprocess
import time
from signal import SIGSTOP

import numpy as np
import pytest

import oarlock
from harness import here
from harness.job import WAIT_LIMIT_S, eventually
from harness.servers import Servers
from harness.tables import count, counted, counters, declare_as, start_step
from oarlock import ps

# The least there is, which keeps these tests short.
SETTINGS = {"OARLOCK_SECRET": "known", "OARLOCK_PEER_TIMEOUT": 2}

# One for the requests, and one for the heartbeat.
CONNECTIONS_PER_CLIENT = 2


def connect(addresses, **options):
    def connect(_):
        here.client = ps.connect(addresses, **{"timeout": WAIT_LIMIT_S} | options)
        here.table = counters(here.client)
        return here.client.transports

    return connect


def test_pushes_resume_after_a_pulled_cable_and_a_reset_each_exactly_once(network, place):
    [trainer], home, away = place([0], **SETTINGS), network.hosts[0], network.add_host()
    with (
        Servers(prefix=home.prefix, host=home.address[4], **SETTINGS) as [near],
        Servers(prefix=away.prefix, host=away.address[6], **SETTINGS) as [far],
    ):
        assert trainer.run(connect([near.address, far.address])) == ["shm", "tcp"]

        def push(_):
            for push in [count(here.table, wait=False) for _ in range(20)]:
                push.wait()
            return counted(here.table)

        # The server gets these pushes, but its answers are lost.
        home.block([away], "drop")
        trainer.start(push)
        eventually(lambda: far.address in trainer.stderr())
        network.heal()
        assert trainer.result() == 20

        network.unplug(away)
        trainer.start(push)
        eventually(lambda: not away.connections())
        network.plug(away)
        assert trainer.result() == 40

        away.reset_connections()
        assert trainer.run(push) == 60


@pytest.fixture
def workers(network, place):
    """Two workers of a `Sync` table and their server, on three hosts, with the default timeouts."""
    job, away = place([0, 1], OARLOCK_SECRET="known"), network.add_host()
    with Servers(prefix=away.prefix, host=away.address[4], OARLOCK_SECRET="known") as [server]:
        yield job, lambda worker: job[worker].run(declare_as(worker, server.address))


def test_a_worker_that_is_cut_off_is_not_taken_for_dead(network, workers):
    (job, declare), host = workers, network.hosts[1]
    relay = network.add_relay(host)
    for worker in 0, 1:
        declare(worker)
    faults = [
        (relay.stop, relay.start, 3),
        (lambda: network.unplug(host), lambda: network.plug(host), 3),
    ]
    for steps, (begin, end, seconds) in enumerate(faults, 1):
        begin()
        start_step(job)
        time.sleep(seconds)
        end()
        assert job.results() == [steps, steps]


def test_a_worker_outlasts_an_outage_in_which_the_server_drops_its_connection(network, workers):
    job, declare = workers
    for worker in 0, 1:
        declare(worker)
    network.unplug(network.hosts[1])
    start_step(job)
    eventually(lambda: len(network.hosts[2].connections()) == CONNECTIONS_PER_CLIENT)
    assert job[0].is_busy_after(2.5)
    network.plug(network.hosts[1])
    assert job.results() == [1, 1]


def test_a_worker_that_finishes_amid_an_outage_still_leaves(network, workers):
    job, declare = workers
    for worker in 0, 1:
        declare(worker)
    network.unplug(network.hosts[1])
    job[1].start(lambda _: here.client.close())
    start_step(job.only(0))
    # For a server that has ended, closing gives up after 10 s.
    assert job[1].is_busy_after(11)
    network.plug(network.hosts[1])
    assert job.results() == [1, None]


@pytest.mark.parametrize("has_unread_bytes", [False, True])
def test_a_worker_that_dies_on_another_host_is_named_long_before_the_peer_timeout(
    network, workers, has_unread_bytes
):
    job, declare = workers
    for worker in 0, 1:
        declare(worker)
    if has_unread_bytes:
        # The server keeps saying that this push waits, so the worker's kernel will send a reset.
        def push_to_another_table(_):
            other = here.client.sparse_table("u", 2, optimizer=ps.Sgd(1), mode=ps.Sync(2))
            here.work = count(other, wait=False)

        job[1].run(push_to_another_table)
        assert not job[1].run(lambda _: [time.sleep(0.1), here.work.done()][-1])
        job[1].signal(SIGSTOP)
        unread = ("ss", "-tnH", "state", "established")
        eventually(lambda: re.search("^[1-9]", network.hosts[1].run(*unread), re.MULTILINE))
    job[1].kill()
    start_step(job[0])
    error = job[0].error()
    assert isinstance(error, oarlock.PeerLost) and error.ranks == [1], error


def test_a_job_that_starts_just_after_a_host_is_lost_takes_nothing_from_the_old(network, place):
    """The server holds the lost host's connections for seconds, and a push that waits on one."""
    (near, lost), away = place([0, 1], OARLOCK_SECRET="known"), network.add_host()
    with Servers(prefix=away.prefix, host=away.address[4], OARLOCK_SECRET="known") as [server]:
        address = server.address

        def join(name, worker):
            client = ps.connect([address], worker=worker, timeout=WAIT_LIMIT_S)
            return client, client.sparse_table(name, 2, optimizer=ps.Sgd(1), mode=ps.Sync(3))

        def begin_old_jobs(_):
            here.old = [join(name, 2) for name in ["left", "failed"]]
            here.work = count(here.old[1][1], amount=100, wait=False)

        def end_old_jobs(_):
            for worker in 0, 1:
                join("left", worker)[0].close()
                with contextlib.suppress(KeyError), join("failed", worker)[0]:
                    raise KeyError

        def run_new_jobs(_):
            tables, works = [], []
            for early in [("left", 0), ("left", 2), ("failed", 0), ("failed", 1)]:
                tables.append(join(*early)[1])
                works.append(count(tables[-1], wait=False))
            # By then the server has dropped the lost host's connections.
            time.sleep(5)
            for late in [("left", 1), ("failed", 2)]:
                works.append(count(join(*late)[1], amount=4, wait=False))
            for work in works:
                work.wait()
            return [(counted(table), table.steps) for table in tables]

        lost.run(begin_old_jobs)
        near.run(end_old_jobs)
        network.unplug(network.hosts[1])
        assert near.run(run_new_jobs) == [(2, 1)] * 4


def test_a_worker_that_is_lost_behind_a_proxy_is_named_at_the_peer_timeout(network, place):
    job, away = place([0, 1], **SETTINGS), network.add_host()
    relay = network.add_relay(network.hosts[1])
    with Servers(prefix=away.prefix, host=away.address[4], **SETTINGS) as [server]:
        # The step then needs a beat from worker 1, so the server has seen the proxy.
        for worker in 1, 0:
            job[worker].run(declare_as(worker, server.address))
        start_step(job)
        assert job.results() == [1, 1]
        # Its kernel goes on answering both ends.
        relay.freeze()
        start_step(job)
        error = job[0].error()
        assert isinstance(error, oarlock.PeerLost) and error.ranks == [1], error
        # The worker has noticed too, and dials again.
        eventually(lambda: "its port is open, but it does not answer" in job[1].stderr())


def test_a_client_leaves_a_link_that_has_no_carrier(network, place):
    [trainer], home, away = place([0], **SETTINGS), network.hosts[0], network.add_host()
    with Servers(prefix=away.prefix, host=away.address[4], **SETTINGS) as [server]:
        trainer.run(connect([server.address]))
        network.switch.ip(f"link set {home.port} down")
        trainer.start(lambda _: [count(here.table), counted(here.table)][-1])
        eventually(lambda: not home.connections(), 10)
        home.ip(f"link add net1 type veth peer name net1 netns {away.name}")
        for number, host in enumerate([home, away], 1):
            host.ip(f"address add 10.78.0.{number}/24 dev net1", "link set net1 up")
        home.ip(f"route add {away.address[4]} via 10.78.0.2")
        assert trainer.result() == 1


def test_a_push_that_is_cut_off_from_a_server_holds_up_no_save(network, place, tmp_path):
    secret, keys = {"OARLOCK_SECRET": "known"}, np.arange(100)
    cut_off, saver, trainer = job = place([0, 1, 1], **secret)
    near, far = network.hosts[1], network.add_host()
    with (
        Servers(1, tmp_path / "a", prefix=near.prefix, host=near.address[4], **secret) as [first],
        Servers(1, tmp_path / "b", prefix=far.prefix, host=far.address[4], **secret) as [second],
    ):
        job.run(connect([first.address, second.address]))
        far.block([network.hosts[0]], "drop")
        cut_off.start(lambda _: count(here.table, keys))
        eventually(lambda: len(far.connections()) == 2 * CONNECTIONS_PER_CLIENT)
        trainer.run(lambda _: count(here.table, keys))
        saver.run(lambda _: here.client.save("whole"))
        network.heal()
        cut_off.result()
        assert trainer.run(lambda _: counted(here.table, keys)) == 2
        assert saver.run(lambda _: [here.client.load("whole"), counted(here.table, keys)][-1]) == 1


def test_a_server_that_stays_out_of_reach_is_named_at_the_timeout(network, place):
    [trainer], away = place([0], **SETTINGS), network.add_host()
    with Servers(prefix=away.prefix, host=away.address[4], **SETTINGS) as [server]:
        trainer.run(connect([server.address], timeout=3))
        network.unplug(away)
        trainer.start(lambda _: count(here.table))
        error = trainer.error()
        assert isinstance(error, oarlock.Timeout) and server.address in str(error), error


def test_by_default_it_listens_on_loopback_alone(network):
    with Servers(prefix=network.add_host().prefix, start=False) as [server]:
        server.address = None
        assert "listening on 127.0.0.1:29500," in server.start().stderr()


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4M", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_loses_nothing_and_the_server_continues_once_there_is_room(small_disk):
    ballast, keys = small_disk / "ballast", np.arange(1000)
    with Servers(1, small_disk, options=["--compact-after", "64K"]) as group:
        client = group.connect()
        table = counters(client, dim=16)
        count(table, keys)
        client.save("kept")
        with pytest.raises(OSError, match="No space"):
            ballast.write_bytes(bytes(4 << 20))

        accepted = 1
        with pytest.raises(oarlock.Error, match=r"is full|No space"):
            while accepted < 100:
                count(table, keys)
                accepted += 1
        # The server has given up its reserve.
        with pytest.raises(OSError, match="No space"), ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        for call in client.save, client.load:
            with pytest.raises(oarlock.Error, match="No space"):
                call("kept")
        assert counted(table, keys) == accepted
        group.restart()
        assert counted(table, keys) == accepted

        ballast.unlink()
        for _ in range(5):
            count(table, keys)
        group.restart()
        assert counted(table, keys) == accepted + 5
        client.load("kept")
        assert counted(table, keys) == 1
