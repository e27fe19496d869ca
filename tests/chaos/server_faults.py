"""Faults of parameter servers and their workers. No push may be lost, doubled or split."""

import time
from signal import SIGCONT, SIGSTOP

from chaos.server_target import SHORT_TIMEOUT_S
from harness.disks import cut_power

FULL_S = 0.6
COLUMNS = ["pushes", "errors", "failed clients", "bytes lost"]


def choose(target, what, among, count=None):
    """The numbers of `count` servers or workers, or of any number of them."""
    rng, size = target.rng, len(among)
    chosen = rng.sample(range(size), min(size, count or rng.randint(1, size)))
    target.note(f"{what} {chosen}")
    return chosen


def choose_servers(target, count=None):
    return [target.servers[it] for it in choose(target, "servers", target.servers, count)]


def choose_workers(target, count=None):
    return choose(target, "workers", target.job, count)


def pause(target, longest_s=0.03):
    time.sleep(target.rng.uniform(0, longest_s))


def start(target, servers):
    for server in servers:
        pause(target)
        server.start(wait=False)
    for server in servers:
        server.await_listening()


def kill_servers(target, count):
    servers = choose_servers(target, count)
    for server in servers:
        server.kill()
    start(target, servers)


def kill_workers(target):
    with target.without_workers(choose_workers(target)):
        pause(target, 0.2)


def kill_servers_and_a_worker(target):
    """The servers stop first, so that the worker dies with a push that only some have seen."""
    servers = choose_servers(target)
    for server in servers:
        server.signal(SIGSTOP)
    pause(target)
    with target.without_workers(choose_workers(target, 1)):
        for server in servers:
            server.kill()
        start(target, servers)


def kill_a_server_amid_a_save(target):
    with target.saving():
        pause(target, 0.05)
        kill_servers(target, 1)


def freeze(target, process):
    target.use_timeout(SHORT_TIMEOUT_S)
    process.signal(SIGSTOP)
    time.sleep(SHORT_TIMEOUT_S * target.rng.uniform(1, 2.5))
    process.signal(SIGCONT)


def reset(target):
    [host] = choose(target, "hosts", target.network.hosts, 1)
    target.network.hosts[host].reset_connections()


def fill_a_disk(target):
    [server] = choose_servers(target, 1)
    # Half of the time, whatever room the server makes is taken too.
    rounds = target.rng.choice([1, 20])
    for _ in range(rounds):
        server.disk.fill()
        time.sleep(FULL_S / rounds)
    server.disk.make_room()


def lose_power(target, count):
    target.use_sync("1")
    target.await_orphans()
    pause(target, 0.2)
    servers = choose_servers(target, count)
    target.tally["bytes lost"] += cut_power(servers)
    start(target, servers)


def lose_power_and_a_worker(target):
    target.use_sync("always")
    servers = choose_servers(target)
    with target.without_workers(choose_workers(target, 1)):
        target.tally["bytes lost"] += cut_power(servers)
        start(target, servers)


def counted(fault):
    """Makes a fault last until all workers push again, and return what happened meanwhile."""

    def inflict(target):
        before = target.totals()
        pause(target)
        fault(target)
        target.await_pushes()
        return target.totals() - before

    return inflict


def print_counts(counts):
    print(
        "\nAfter each error the worker repeated its push, with a new client if its own had failed."
    )
    print("The bytes are those that the servers had written and a power loss took.\n")
    print("| Fault | Count |", " | ".join(map(str.capitalize, COLUMNS)), "|")
    print("|---|--:|" + "--:|" * len(COLUMNS))
    for name in filter(counts.__contains__, SERVER_FAULTS):
        sums = [sum(it[column] for it in counts[name]) for column in COLUMNS]
        print("|", " | ".join(map(str, [name, len(counts[name]), *sums])), "|")
    print()


SERVER_FAULTS = {
    "kill-server": counted(lambda it: kill_servers(it, 1)),
    "kill-servers": counted(lambda it: kill_servers(it, it.rng.choice([2, 3]))),
    "kill-workers": counted(kill_workers),
    "kill-both": counted(kill_servers_and_a_worker),
    "kill-amid-save": counted(kill_a_server_amid_a_save),
    "freeze-server": counted(lambda it: freeze(it, *choose_servers(it, 1))),
    "freeze-worker": counted(lambda it: freeze(it, *it.job.only(*choose_workers(it, 1)))),
    "reset": counted(reset),
    "full-disk": counted(fill_a_disk),
    "power-loss": counted(lambda it: lose_power(it, 1)),
    "power-losses": counted(lambda it: lose_power(it, it.rng.choice([2, 3]))),
    "power-loss-and-kill": counted(lose_power_and_a_worker),
}
