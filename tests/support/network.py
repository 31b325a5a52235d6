"""Hosts that are network namespaces with names of their own, and a switch that can fail."""

import contextlib
import itertools
import os
import signal
import subprocess
import textwrap
from pathlib import Path

from .jobs import RANKWATCH, Job, environment_for

MESH_PORTS = "29700-29709"
_networks = itertools.count()


def _run(words, **options):
    return subprocess.run(words.split(), check=True, text=True, **options)


class Network:
    """Host N is `nodeN`. Its interface `wire` leads to the switch, and `spare` nowhere."""

    def __init__(self, folder):
        self._stem = f"rankwatch-{os.getpid()}-{next(_networks)}"
        self._made = []
        self._names = folder / f"{self._stem}.hosts"

    def _add(self, name):
        _run(f"ip netns add {self._stem}-{name}")
        self._made.append(f"{self._stem}-{name}")
        return f"ip -n {self._stem}-{name}"

    def build(self, count, ipv6=False):
        self.addresses = [f"fd99::{n + 1}" if ipv6 else f"10.99.0.{n + 1}" for n in range(count)]
        names = [f"{address} node{host}\n" for host, address in enumerate(self.addresses)]
        self._names.write_text("127.0.0.1 localhost\n" + "".join(names))
        switch = self._add("switch")
        _run(f"{switch} link add name hub up type bridge")
        for host, address in enumerate(self.addresses):
            ip = self._add(host)
            _run(f"{ip} link add name spare up type veth peer name stub")
            _run(f"{ip} address add 10.98.0.{host + 1}/24 dev spare")
            _run(f"{ip} link add name wire type veth peer name port{host} netns {self._made[0]}")
            _run(f"{ip} address add {address}/{'64 nodad' if ipv6 else 24} dev wire")
            _run(f"{switch} link set port{host} master hub up")
            for interface in ("lo", "wire", "stub"):
                _run(f"{ip} link set {interface} up")
        return self

    def enter(self, host):
        """The words that make a command run on this host."""
        setup = f'hostname node{host} && mount --bind "$0" /etc/hosts && exec "$@"'
        namespaces = ["ip", "netns", "exec", f"{self._stem}-{host}", "unshare", "--uts", "--mount"]
        return [*namespaces, "sh", "-c", setup, str(self._names)]

    def drop(self, *matches):
        """From now on, the switch silently drops what these nftables matches match, and no more."""
        rules = "".join(f"{match} counter drop\n" for match in matches)
        chain = f"chain faults {{\ntype filter hook forward priority 0\n{rules}}}"
        script = f"flush ruleset\ntable bridge faults {{\n{chain}\n}}\n"
        _run(f"ip netns exec {self._made[0]} nft -f -", input=script)

    @property
    def dropped(self):
        """How many packets, since the last `drop`."""
        words = _run(f"ip netns exec {self._made[0]} nft list ruleset", capture_output=True)
        pairs = itertools.pairwise(words.stdout.split())
        return sum(int(count) for word, count in pairs if word == "packets")

    def cut_off(self, host):
        self.drop(f"iifname port{host}", f"oifname port{host}")

    def _kill_all_in(self, namespace):
        for pid in _run(f"ip netns pids {namespace}", capture_output=True).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def power_off(self, host):
        self.cut_off(host)
        self._kill_all_in(f"{self._stem}-{host}")

    def close(self):
        for namespace in self._made:
            self._kill_all_in(namespace)
            _run(f"ip netns delete {namespace}")


class HostsJob(Job):
    """One `rankwatch run` on each host. They share the job's folder, as on a cluster."""

    def __init__(self, folder, network, body, *options, each=1, rendezvous="static", **more):
        folder.mkdir()
        self.folder, self.network, self.each = folder, network, each
        self.hosts = more.pop("hosts", len(network.addresses))
        self.ranks, self.options, self.rendezvous = self.hosts * each, options, rendezvous
        self.script = folder / "train.py"
        self.script.write_text("from counting import *\n" + textwrap.dedent(body))
        (folder / "notes").touch()
        self.prefixes, self.env = more.pop("prefixes", {}), more.pop("env", {})
        assert not more, more
        self.processes = [self.launch(host) for host in range(self.hosts)]

    def launch(self, host, node_rank=None, master=0):
        node_rank = host if node_rank is None else node_rank
        shape = (
            f"--nnodes={self.hosts} --nproc-per-node={self.each} "
            + {
                "static": f"--node-rank={node_rank} --master-addr=node{master}",
                "c10d": f"--rdzv-backend=c10d --rdzv-endpoint=node{master} --rdzv-id=job",
            }[self.rendezvous]
        )
        options = [option.replace("HOST", str(host)) for option in self.options]
        command = [*self.network.enter(host), *self.prefixes.get(host, []), *RANKWATCH, "run"]
        command += [f"--ports={MESH_PORTS}", *options, *shape.split(), str(self.script)]
        env = environment_for(self.folder) | self.env
        del env["GLOO_SOCKET_IFNAME"]
        with open(self.folder / "stdout", "ab") as out, open(self.folder / "stderr", "ab") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            return subprocess.Popen(
                command, env=env, cwd=self.folder, start_new_session=True, **streams
            )

    def reports(self, pattern="rankwatch-reports"):
        return sorted(Path(self.folder).glob(f"{pattern}/*.json"))
