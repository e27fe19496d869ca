"""Hosts made of network namespaces, joined by a bridge. It needs root and iproute2.

The bridge has a namespace of its own, so no packet can reach the machine's real network.
"""

import secrets
import subprocess

INTERFACE = "net0"


class Namespace:
    def __init__(self, name):
        self.name = name
        # A command that starts with this runs here.
        self.prefix = ["ip", "netns", "exec", name]
        subprocess.run(["ip", "netns", "add", name], check=True)

    def ip(self, *commands):
        batch = "\n".join(commands)
        subprocess.run(["ip", "-n", self.name, "-batch", "-"], input=batch, text=True, check=True)

    def delete(self):
        subprocess.run(["ip", "netns", "delete", self.name], check=True)


class Network:
    def __init__(self):
        self.switch = Namespace(f"oarlock-{secrets.token_hex(4)}")
        self.hosts = []
        self.switch.ip("link add switch type bridge", "link set switch up")

    def add_host(self, families=(4, 6)):
        """A new host. Its `address` maps each family to the host part of an oarlock address."""
        number = len(self.hosts) + 1
        host = Namespace(f"{self.switch.name}-{number}")
        self.hosts.append(host)
        host.port = f"port{number}"
        self.switch.ip(
            f"link add {host.port} type veth peer name {INTERFACE} netns {host.name}",
            f"link set {host.port} master switch up",
        )
        v4, v6 = f"10.77.0.{number}", f"fd77::{number}"
        host.address = {4: v4, 6: f"[{v6}]"}
        assignments = {4: f"{v4}/24", 6: f"{v6}/64 nodad"}
        host.ip(
            *(f"address add {assignments[family]} dev {INTERFACE}" for family in families),
            "link set lo up",
            f"link set {INTERFACE} up",
        )
        return host

    def unplug(self, host):
        """Drops all of the host's packets from now on, and tells nobody."""
        self.switch.ip(f"link set {host.port} nomaster")

    def delete(self):
        for namespace in [*self.hosts, self.switch]:
            namespace.delete()
