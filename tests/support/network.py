"""Machines for a test: network namespaces on one bridge, with no way out."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack
from functools import partial

import pytest


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(os.open(namespace, os.O_RDONLY), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


class Machine:
    """A namespace that lives only as long as its holder, which ends when the test process does."""

    def __init__(self, stack):
        self.holder = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        if not self.holder.stdout.readline():
            pytest.skip("this machine does not allow new network namespaces")
        namespace = f"/proc/{self.holder.pid}/ns/net"
        self.prefix, self.enter = ["nsenter", f"--net={namespace}"], partial(_enter, namespace)
        self.ip = None

    def run(self, *command, stdin=None):
        done = subprocess.run([*self.prefix, *command], input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def cut_link(self):
        """Drops every packet without a word, as a failed router does."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; }}\n"
            for hook in ("input", "output")
        )
        self.run("nft", "-f", "-", stdin=f"table inet cut {{\n{chains}}}\n")

    def restore_link(self):
        self.run("nft", "delete", "table", "inet", "cut")


class Network(ExitStack):
    def __init__(self, subnet="10.77.0"):
        super().__init__()
        self.subnet = subnet
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        for tool in ("unshare", "nsenter", "ip", "nft", "ss"):
            if not shutil.which(tool):
                pytest.skip(f"{tool} is not installed")
        self.switch = Machine(self)
        self.switch.run("ip", "link", "add", "lan", "up", "type", "bridge")
        self.count = 0

    def machine(self):
        machine = Machine(self)
        machine.ip = self.connect(machine, "eth0")
        return machine

    def connect(self, machine, interface):
        """Plugs a machine in, and gives its address here."""
        self.count += 1
        ip, port = f"{self.subnet}.{self.count}", f"port{self.count}"
        peer = ["peer", "name", interface, "netns", str(machine.holder.pid)]
        self.switch.run("ip", "link", "add", port, "up", "master", "lan", "type", "veth", *peer)
        machine.run("ip", "address", "add", f"{ip}/24", "dev", interface)
        machine.run("ip", "link", "set", interface, "up")
        return ip
