"""Each fault, and what must come of it. One that causes an error returns its delays."""

import functools
import signal
import time

from chaos.crew import PEER_TIMEOUT_S
from harness.network import Connection
from oarlock import LinkFailed, PeerLost, Timeout

# The timeout of calls while a rank is frozen for good. It is long during all other faults.
TIMEOUT_S = 2

# How long ranks work on after a fault that should harm nothing.
AFTERMATH_S = 0.5


def kill(crew, count):
    """A second death comes at about the time of the shrink."""
    victims = crew.dice.sample(crew.job, count)
    crew.note(f"victims: {crew.describe(victims)}")
    crew.start(doomed=victims)
    victims[0].kill()
    for victim in victims[1:]:
        time.sleep(crew.dice.uniform(0, 0.7) ** 2)
        victim.kill()
    _, delays = crew.expect_recovery(PeerLost, victims, lost=victims)
    crew.dismiss(victims)
    return delays


def freeze_briefly(crew):
    victim, seconds = crew.dice.choice(crew.job), crew.dice.uniform(0.1, PEER_TIMEOUT_S + 1.5)
    crew.note(f"{crew.describe([victim])}, for {seconds:.1f} s")
    crew.start(seconds=seconds + AFTERMATH_S)
    victim.signal(signal.SIGSTOP)
    time.sleep(seconds)
    victim.signal(signal.SIGCONT)
    crew.expect_no_error()


def freeze_past_the_timeout(crew):
    victims = [crew.dice.choice(crew.job)]
    crew.note(f"victim: {crew.describe(victims)}")
    crew.start(timeout=TIMEOUT_S, doomed=victims)
    victims[0].signal(signal.SIGSTOP)
    _, delays = crew.expect_recovery(Timeout, victims, lost=victims)
    victims[0].signal(signal.SIGCONT)
    crew.expect_refusal(victims)
    crew.dismiss(victims)
    return delays


def choose_connection(crew, is_data):
    found = [it for it in crew.network.connections(crew.job) if it[2].is_data == is_data]
    *ranks, connection = crew.dice.choice(found)
    ends = crew.job.only(*ranks)
    crew.note(f"between {crew.describe(ends)}: {connection.own} to {connection.other}")
    return ends, connection


def reset_a_control_connection(crew):
    _, connection = choose_connection(crew, is_data=False)
    crew.start(seconds=2 * AFTERMATH_S)
    connection.reset()
    crew.expect_no_error()


def break_a_data_connection(crew, harm):
    ends, connection = choose_connection(crew, is_data=True)
    crew.start()
    harm(connection)
    blamed, delays = crew.expect_recovery(LinkFailed, ends)
    assert blamed == ends, "only one end is named"
    crew.network.heal()
    return delays


def unplug_briefly(crew):
    host, seconds = crew.dice.choice(crew.hosts), crew.dice.uniform(0.1, PEER_TIMEOUT_S / 4)
    crew.note(f"host {crew.network.hosts.index(host)}, for {seconds:.1f} s")
    crew.start(seconds=PEER_TIMEOUT_S + AFTERMATH_S)
    crew.network.unplug(host)
    time.sleep(seconds)
    crew.network.plug(host)
    crew.expect_no_error()


def partition(crew, verdicts):
    side = crew.dice.sample(crew.hosts, crew.dice.randrange(1, len(crew.hosts)))
    other_side = [host for host in crew.hosts if host not in side]
    groups = [[rank for rank in crew.job if rank.host in hosts] for hosts in (side, other_side)]
    lost = min(groups, key=lambda ranks: (len(ranks), crew.job[0] in ranks))
    verdict = crew.dice.choice(verdicts)
    crew.note(f"by {verdict}, and the side that must give up is {crew.describe(lost)}")

    crew.start(doomed=lost)
    crew.network.partition(side, other_side, verdict)
    if verdict == "drop":
        blamed, delays = crew.expect_recovery(PeerLost, lost, lost=lost)
        silent = {rank.host for rank in blamed}
        assert blamed == [rank for rank in lost if rank.host in silent], "half a host is named"
    else:
        # Hosts get their rules one after another, and the first refusal may be of just one link.
        blamed, delays = crew.expect_recovery((PeerLost, LinkFailed), crew.job, lost=lost)
        spared = [rank for rank in blamed if rank not in lost]
        assert len(spared) <= (len(blamed) == 2), "a false accusation"
    crew.expect_refusal(lost)
    crew.network.heal()
    crew.dismiss(lost)
    return delays


FAULTS = {
    "kill": functools.partial(kill, count=1),
    "kill-two": functools.partial(kill, count=2),
    "brief-freeze": freeze_briefly,
    "long-freeze": freeze_past_the_timeout,
    "control-reset": reset_a_control_connection,
    "data-reset": functools.partial(break_a_data_connection, harm=Connection.reset),
    "data-black-hole": functools.partial(break_a_data_connection, harm=Connection.black_hole),
    "brief-outage": unplug_briefly,
    "silent-partition": functools.partial(partition, verdicts=["drop"]),
    "refusing-partition": functools.partial(partition, verdicts=["reject", "reset"]),
}
