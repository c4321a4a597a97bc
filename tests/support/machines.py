"""Machines on a private network: each is a network namespace, joined by a bridge to the one that runs the test."""

import os
import subprocess

from tests.support.processes import ServerProcess, require_tool, run, wait_until

_BRIDGE = "bridge0"


def in_new_namespace(*command):
    """The command line that runs `command` as root of a network that has only loopback."""
    namespace = [require_tool("unshare", "util-linux"), "--map-root-user", "--net"]
    return [*namespace, "sh", "-c", '"$0" link set lo up && exec "$@"', require_tool("ip", "iproute2"), *command]


def add_bridge():
    """Make the network 10.0.0.0/24. The process must have been started by `in_new_namespace`."""
    assert len(run("ip", "-brief", "link").splitlines()) == 1, "this must run in a network namespace of its own"
    run("ip", "link", "add", _BRIDGE, "up", "type", "bridge")
    run("ip", "address", "add", "10.0.0.254/24", "dev", _BRIDGE)


class Machine(ServerProcess):
    """The machine 10.0.0.`number`. A command runs on it if `wrapper` goes in front."""

    def __init__(self, number):
        super().__init__(["unshare", "--net", "sleep", "infinity"])
        self.host = f"10.0.0.{number}"

    @property
    def wrapper(self):
        return ["nsenter", "--target", self.pid, "--net"]

    def wait_until_ready(self):
        ours, cable = os.readlink("/proc/self/ns/net"), f"veth{self.pid}"
        wait_until(lambda: os.readlink(f"/proc/{self.pid}/ns/net") != ours, "the namespace")
        run("ip", "link", "add", cable, "type", "veth", "peer", "name", "eth0", "netns", self.pid)
        run("ip", "link", "set", cable, "master", _BRIDGE, "up")
        run(*self.wrapper, "ip", "address", "add", f"{self.host}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*self.wrapper, "ip", "link", "set", device, "up")

    def drop(self, incoming="", outgoing=""):
        """Silently drop the packets that match these nftables expressions, and from now on no others."""
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {match} drop; }}\n"
            for hook, match in (("input", incoming), ("output", outgoing))
            if match
        )
        rules = f"flush ruleset\ntable ip faults {{\n{''.join(chains)}}}\n"
        command = [*map(str, self.wrapper), require_tool("nft", "nftables"), "--file", "-"]
        subprocess.run(command, input=rules, text=True, check=True)
