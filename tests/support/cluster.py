"""Hosts with names of their own, on a network that leads nowhere else, for real launchers."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.jobs import eventually

ADDRESSES = {"head": "10.98.0.1", "node08": "10.98.0.8", "node09": "10.98.0.9"}
NODES = list(ADDRESSES)[1:]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed: run .ci/full-needs")


class Cluster:
    """Each host is a set of namespaces, which a `cat` keeps alive."""

    def __init__(self, folder):
        need("ip", "unshare", "nsenter")
        if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode:
            pytest.skip("making namespaces needs root")
        self.folder, self.holders, self.daemons = folder, {}, []

    def connect(self):
        hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for name in ADDRESSES:
            line = f"hostname {name} && ip link set lo up && mount --bind hosts /etc/hosts"
            line += " && mount --bind nsswitch.conf /etc/nsswitch.conf && echo && exec cat"
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", line]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen(command, cwd=self.folder, **pipes)
            assert holder.stdout.readline(), f"cannot make the host {name}"
            self.holders[name] = holder
        self.ip("head", "link add wire type bridge")
        for name in NODES:
            self.ip("head", f"link add {name} type veth peer wire netns {self.holders[name].pid}")
            self.ip("head", f"link set {name} master wire up")
        for name, address in ADDRESSES.items():
            self.ip(name, f"address add {address}/24 dev wire")
            self.ip(name, "link set wire up")

    def ip(self, host, words):
        subprocess.run([*self.on(host), "ip", *words.split()], check=True)

    def on(self, host):
        """Goes before a command. Entering a mount namespace loses the working folder."""
        enter = ["nsenter", f"--target={self.holders[host].pid}", "--net", "--uts", "--mount"]
        return ["sh", "-c", f'exec {" ".join(enter)} env -C "$(pwd)" "$@"', "sh"]

    def serve(self, host, *command):
        with open(self.folder / "daemons.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            daemon = subprocess.Popen([*self.on(host), *command], cwd=self.folder, **streams)
        self.daemons.append(daemon)

    def close(self):
        """Kills what runs on these hosts, all of which was started through `on`."""
        # Open descriptors keep the namespaces' numbers from being given to others.
        held = [os.open(f"/proc/{it.pid}/ns/net", os.O_RDONLY) for it in self.holders.values()]
        ours = {os.fstat(it).st_ino for it in held}

        def kill_all():
            found = False
            for namespace in Path("/proc").glob("[0-9]*/ns/net"):
                with contextlib.suppress(OSError):
                    if namespace.stat().st_ino in ours:
                        os.kill(int(namespace.parts[2]), signal.SIGKILL)
                        found = True
            return not found

        eventually(kill_all, "the hosts to empty")
        for process in [*self.daemons, *self.holders.values()]:
            process.communicate()
        for descriptor in held:
            os.close(descriptor)


@contextlib.contextmanager
def cluster(folder):
    hosts = Cluster(folder)
    try:
        hosts.connect()
        yield hosts
    finally:
        hosts.close()


#: Jobs for any launcher of three ranks, of which the last is alone on the second node.
KILLED = """
init()
names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
note("placed", place=[os.environ[it] for it in names])
let_others_block(2)
with handler():
    die() if rank == 2 else dist.barrier()
"""
RESTARTED = "count(9, lambda step: (attempt, step, rank) in [(0, 3, 2), (1, 6, 0)] and die())"


def assert_killed(job, master="node08"):
    places = sorted(note["place"] for note in job.notes("placed"))
    assert places == [[*it, master] for it in ("0302", "1312", "2301")]
    assert (job.incident["kind"], job.incident["culprits"]) == ("died", [2])
    assert job.incident["culprit_hosts"] == ["node09"]
    assert len(job.said("died: rank 2 was killed by SIGKILL")) == len(NODES)
    assert job.noted("fault") == job.noted("handled") == [0, 1]
    assert job.statuses != [0]


def assert_restarted(job):
    resumed = sorted((it["attempt"], it["step"]) for it in job.notes("resumed"))
    assert resumed == [(0, 0)] * 3 + [(1, 3)] * 3 + [(2, 6)] * 3
    assert [it["is_right"] for it in job.notes("done")] == [True] * 3
    assert [it["culprit_hosts"] for it in job.incidents] == [["node09"], ["node08"]]
    assert (job.statuses, job.said("warning")) == ([0], [])
