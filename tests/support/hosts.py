"""Hosts with names of their own, behind a switch that can fail and that leads nowhere else."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from .jobs import eventually

#: The hosts of `cluster`, for real launchers.
ADDRESSES = {"head": "10.98.0.1", "node08": "10.98.0.8", "node09": "10.98.0.9"}
NODES = list(ADDRESSES)[1:]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed: run .ci/full-needs")


class Hosts:
    """Each host is a set of namespaces, which a `cat` keeps alive. So is the switch."""

    def __init__(self, folder):
        need("ip", "unshare", "nsenter")
        if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode:
            pytest.skip("making namespaces needs root")
        self.folder, self.addresses, self.daemons, self._holders = folder, {}, [], {}

    def connect(self, addresses, spare=False):
        """Makes a host for each name, whose interface `wire` has that address."""
        self.addresses = addresses
        names = "".join(f"{address} {host}\n" for host, address in addresses.items())
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._add("switch")
        self._run("switch", "ip link add name hub up type bridge")
        for number, (host, address) in enumerate(addresses.items()):
            self._add(host)
            if spare:
                # It comes before `wire`, so that taking the first interface is wrong.
                self._run(host, "ip link add name spare up type veth peer name stub")
                self._run(host, f"ip address add 10.98.0.{number + 1}/24 dev spare")
                self._run(host, "ip link set stub up")
            peer = f"peer name {host} netns {self._holders['switch'].pid}"
            self._run(host, f"ip link add name wire type veth {peer}")
            length = "64 nodad" if ":" in address else "24"
            self._run(host, f"ip address add {address}/{length} dev wire")
            self._run("switch", f"ip link set {host} master hub up")
            self._run(host, "ip link set wire up")

    def build(self, count, ipv6=False):
        """Makes `node0`, `node1` and so on, each also with an interface `spare` to nowhere."""
        stem = "fd99::" if ipv6 else "10.99.0."
        addresses = {f"node{number}": f"{stem}{number + 1}" for number in range(count)}
        self.connect(addresses, spare=True)

    def _add(self, host):
        line = f"hostname {host} && ip link set lo up && mount --bind hosts /etc/hosts"
        line += " && mount --bind nsswitch.conf /etc/nsswitch.conf && echo && exec cat"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", line]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(command, cwd=self.folder, **pipes)
        assert holder.stdout.readline(), f"cannot make the host {host}"
        self._holders[host] = holder

    def _run(self, host, words, **options):
        return subprocess.run([*self.on(host), *words.split()], check=True, text=True, **options)

    def on(self, host):
        """Goes before a command. Entering a mount namespace loses the working folder."""
        enter = ["nsenter", f"--target={self._holders[host].pid}", "--net", "--uts", "--mount"]
        return ["sh", "-c", f'exec {" ".join(enter)} env -C "$(pwd)" "$@"', "sh"]

    def serve(self, host, *command):
        with open(self.folder / "daemons.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            daemon = subprocess.Popen([*self.on(host), *command], cwd=self.folder, **streams)
        self.daemons.append(daemon)

    def drop(self, *matches):
        """From now on, the switch silently drops what these nftables matches match, and no more."""
        rules = "".join(f"{match} counter drop\n" for match in matches)
        chain = f"chain faults {{\ntype filter hook forward priority 0\n{rules}}}"
        script = f"flush ruleset\ntable bridge faults {{\n{chain}\n}}\n"
        self._run("switch", "nft -f -", input=script)

    @property
    def dropped(self):
        """How many packets, since the last `drop`."""
        words = self._run("switch", "nft list ruleset", capture_output=True).stdout.split()
        return sum(int(count) for word, count in itertools.pairwise(words) if word == "packets")

    def cut_off(self, *hosts):
        self.drop(*(f"{side} {host}" for host in hosts for side in ("iifname", "oifname")))

    def power_off(self, *hosts):
        self.cut_off(*hosts)
        self._empty([self._holders[host] for host in hosts])

    def _empty(self, holders):
        """Kills what runs beside these holders, all of which was started through `on`."""
        # While a holder lives, the number of its namespace is given to no other.
        ours = {os.stat(f"/proc/{holder.pid}/ns/net").st_ino for holder in holders}
        spared = {holder.pid for holder in holders}

        def kill_all():
            found = False
            for namespace in Path("/proc").glob("[0-9]*/ns/net"):
                pid = int(namespace.parts[2])
                with contextlib.suppress(OSError):
                    if pid not in spared and namespace.stat().st_ino in ours:
                        os.kill(pid, signal.SIGKILL)
                        found = True
            return not found

        eventually(kill_all, "the hosts to empty")

    def close(self):
        self._empty(self._holders.values())
        for holder in self._holders.values():
            holder.kill()
        for process in [*self.daemons, *self._holders.values()]:
            process.communicate()


@contextlib.contextmanager
def cluster(folder):
    with contextlib.closing(Hosts(folder)) as hosts:
        hosts.connect(ADDRESSES)
        yield hosts
