"""Jobs that run on several test hosts, and what must come of them."""

import subprocess
import sys
import textwrap
from pathlib import Path

from .hosts import NODES
from .jobs import RANKWATCH, Job, environment_for, eventually
from .saved import saved_step

PEER_PORTS = "29700-29709"


class HostsJob(Job):
    """One `rankwatch run` on each host. They share the job's folder, as on a cluster.

    With the `rendezvous` "exec" or "sidecar", each host runs one rank under `rankwatch exec`.
    """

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
        env = environment_for(self.folder) | self.env
        if self.rendezvous in ("exec", "sidecar"):
            env |= {"RANK": str(node_rank), "WORLD_SIZE": str(self.hosts), "LOCAL_RANK": "0"}
            env |= {"MASTER_ADDR": f"node{master}", "MASTER_PORT": "29500"}
            verb, shape = "exec", ["--", sys.executable] * (self.rendezvous == "sidecar")
        else:
            meeting = {
                "static": f"--node-rank={node_rank} --master-addr=node{master}",
                "c10d": f"--rdzv-backend=c10d --rdzv-endpoint=node{master} --rdzv-id=job",
            }[self.rendezvous]
            verb = "run"
            shape = f"--nnodes={self.hosts} --nproc-per-node={self.each} {meeting}".split()
        options = [option.replace("HOST", str(host)) for option in self.options]
        command = [*self.network.on(f"node{host}"), *self.prefixes.get(host, []), *RANKWATCH, verb]
        command += [f"--ports={PEER_PORTS}", *options, *shape, str(self.script)]
        del env["GLOO_SOCKET_IFNAME"]
        with open(self.folder / "stdout", "ab") as out, open(self.folder / "stderr", "ab") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            return subprocess.Popen(
                command, env=env, cwd=self.folder, start_new_session=True, **streams
            )

    def reports(self, pattern="rankwatch-reports"):
        return sorted(Path(self.folder).glob(f"{pattern}/*.json"))


#: Jobs for any launcher of three ranks, of which the last is alone on the second node.
KILLED = """
init()
names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
note("placed", place=[os.environ[name] for name in names])
let_others_block(2)
with handler():
    die() if rank == 2 else dist.barrier()
"""
RESTARTED = "count(9, lambda step: (attempt, step, rank) in [(0, 3, 2), (1, 6, 0)] and die())"


#: The same three, of which the last goes with its keeper, and nothing is saved before.
LOSES_A_KEEPER = """
def lose(step):
    if (step, rank) == (6, 2):
        time.sleep(0.5)
        note("failing")
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
count(9, lose, pause=0.1)
"""


def assert_saved_by_the_others(job):
    eventually(lambda: not job.living(), "the savers' end")
    assert saved_step(job.folder / "state") in (5, 6)


def assert_killed(job, master="node08"):
    places = sorted(note["place"] for note in job.notes("placed"))
    assert places == [[*digits, master] for digits in ("0302", "1312", "2301")]
    assert (job.incident["kind"], job.incident["culprits"]) == ("died", [2])
    assert job.incident["culprit_hosts"] == ["node09"]
    assert len(job.said("died: rank 2 was killed by SIGKILL")) == len(NODES)
    assert job.noted("fault") == job.noted("handled") == [0, 1]
    assert job.statuses != [0]


def assert_restarted(job):
    resumed = sorted((note["attempt"], note["step"]) for note in job.notes("resumed"))
    assert resumed == [(0, 0)] * 3 + [(1, 3)] * 3 + [(2, 6)] * 3
    assert [note["is_right"] for note in job.notes("done")] == [True] * 3
    assert [incident["culprit_hosts"] for incident in job.incidents] == [["node09"], ["node08"]]
    assert (job.statuses, job.said("warning")) == ([0], [])
