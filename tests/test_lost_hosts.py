"""A host is lost with all that it holds, and the others save for it."""

import contextlib
import functools
import json
import subprocess

import pytest
from support import training
from support.host_jobs import HostsJob
from support.hosts import Hosts
from support.jobs import RANKWATCH, eventually
from support.slots import on_ranks

pytestmark = pytest.mark.slow

STEPS = 60
TRAINING = f"""
import training
init(connect=False)
values = training.make(os.environ["HOW"])
state = rankwatch.State(**values, ballast=ones(int(os.environ.get("BALLAST", 1))) * rank)
note("resumed", step=state.step)
while state.step < {STEPS}:
    training.learn(values)
    state.step += 1
    note("step", step=state.step)
    state.commit()
    time.sleep(float(os.environ.get("PAUSE", 0)))
note("done", weights=training.fingerprint(state.model))
"""
OPTIONS = ["--state-dir=state", "--unreachable=3s"]


@functools.cache
def undisturbed(how, size):
    def train(_):
        return training.fingerprint(training.train(training.make(how), STEPS)["model"])

    return on_ranks(size, train)


@pytest.fixture
def network(tmp_path):
    with contextlib.closing(Hosts(tmp_path)) as network:
        network.build(4)
        yield network


@pytest.fixture
def launch(network, tmp_path):
    with contextlib.ExitStack() as jobs:

        def launch(how, rendezvous, hosts, **env):
            env = {"HOW": how, "PAUSE": "0.3"} | env
            shape = {"hosts": hosts, "rendezvous": rendezvous, "env": env}
            job = HostsJob(tmp_path / "job", network, TRAINING, *OPTIONS, **shape)
            return jobs.enter_context(contextlib.closing(job))

        yield launch


def last_step(job):
    return max((note["step"] for note in job.notes("step")), default=0)


def copy_lag(job):
    """As rank 1's host shows it."""
    command = [*job.network.on("node1"), *RANKWATCH, "status", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["copy_lag"]


def requeue(job, hosts, how):
    """Returns the step from which the job has gone on, to the end of an undisturbed run."""
    job.env["PAUSE"] = "0"
    job.processes = [job.launch(host, rank, master=hosts[0]) for rank, host in enumerate(hosts)]
    assert set(job.finish().statuses) == {0}
    done = sorted(job.notes("done"), key=lambda note: note["rank"])
    assert [note["weights"] for note in done] == undisturbed(how, job.ranks)
    (step,) = {note["step"] for note in job.notes("resumed")[-job.ranks :]}
    return step


@pytest.mark.parametrize(
    ("how", "rendezvous", "lost"),
    [("ddp", "static", 0), ("fsdp", "exec", 1), ("fsdp", "sidecar", 0)],
)
def test_the_next_job_loses_at_most_two_steps(network, launch, how, rendezvous, lost):
    job = launch(how, rendezvous, hosts=3)
    eventually(lambda: last_step(job) >= 6, "some steps")
    # Rank 0 has a lease, and so has the holder of its copy. Neither may delay the next job.
    leases = job.folder / "state/.lock"
    eventually(lambda: len({path.name.split("=")[0] for path in leases.iterdir()}) == 2, "leases")
    network.power_off(f"node{lost}")
    assert 0 not in job.finish().statuses
    assert not list(leases.glob("*"))
    assert (job.incident["kind"], job.incident["culprits"]) == ("unreachable", [lost])
    reached = last_step(job)
    assert reached - 2 <= requeue(job, [host for host in range(4) if host != lost], how) <= reached


def test_on_a_slow_network_the_copies_lag_and_the_steps_do_not(network, launch):
    job = launch("ddp", "exec", hosts=2, BALLAST="1000000")
    eventually(lambda: last_step(job) >= 4, "some steps")
    # The ballast differs between the ranks, and only copies send that much at once.
    network.drop("ip length > 1200 tcp dport 29700-29709")
    blocked_at = last_step(job)
    eventually(lambda: last_step(job) >= blocked_at + 8, "more steps")
    assert copy_lag(job) >= 7
    network.power_off("node1")
    job.finish()
    network.drop()
    assert blocked_at - 2 <= requeue(job, [0, 2], "ddp") <= blocked_at + 1


def test_in_a_partition_only_a_side_that_holds_every_rank_saves(network, launch):
    job = launch("fsdp", "exec", hosts=3)
    eventually(lambda: last_step(job) >= 4, "some steps")
    network.cut_off("node0")
    eventually(lambda: job.statuses[0] is not None, "rank 0's end")
    assert job.said("no host has the state of rank 1")
    job.finish()
    # The other side has ranks 1 and 2, and the copy of rank 0.
    assert len(list(job.folder.glob("state/save-*"))) == 1
    network.drop()
    assert requeue(job, [0, 1, 2], "fsdp") >= 2
