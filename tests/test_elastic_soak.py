"""Hosts are lost or cut off at random moments, one after the other. `ROUNDS` makes it longer."""

import contextlib
import os
import random
import time

import pytest
from support import training
from support.elastic_jobs import ElasticJob, serve_a_store
from support.hosts import Hosts
from support.slots import on_ranks

pytestmark = pytest.mark.slow

#: Of three rounds, one loses a host, one loses its spare too, and one has a partition.
ROUNDS = int(os.environ.get("ROUNDS", 3))
SIZE = 3
TRAINING = """
import training
host = os.uname().nodename
note("started", host=host, attempt=attempt)
init(connect=False)
values = training.make(os.environ["HOW"])
state = rankwatch.State(**values)
note("resumed", step=state.step, attempt=attempt, host=host)
with contextlib.suppress(rankwatch.Fault):
    while True:
        training.learn(values)
        stop = torch.tensor([int((folder / "stop").exists())])
        dist.all_reduce(stop)
        state.step += 1
        note("step", step=state.step, attempt=attempt)
        state.commit()
        if stop:
            break
        time.sleep(0.3)
    note("done", step=state.step, weights=training.fingerprint(state.model))
"""


def latest_attempt(job):
    return max(note["attempt"] for note in job.notes("started"))


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Hosts(tmp_path)))
        network.build(SIZE + 3)
        serve_a_store(network, "node0")

        def launch(how, *options):
            options += ("--rdzv-endpoint=node0", "--rdzv-conf=keep_alive_interval=2")
            options += ("--unreachable=2s", "--state-dir=state", "--save-every=1s")
            job = ElasticJob(tmp_path / "job", network, *options, body=TRAINING, env={"HOW": how})
            return stack.enter_context(contextlib.closing(job)), network

        yield launch


def assert_it_ends_as_if_undisturbed(job, how, ranks):
    job.stop()
    assert not job.said("resuming from the save")
    done = sorted(job.notes("done"), key=lambda note: note["rank"])

    def undisturbed(_):
        return training.fingerprint(training.train(training.make(how), done[0]["step"])["model"])

    assert [note["weights"] for note in done] == on_ranks(ranks, undisturbed)


def test_a_spare_takes_all_ranks_of_a_host_with_their_shards(launch):
    job, network = launch("fsdp", "--restarts=1", "--nnodes=2", "--nproc-per-node=2")
    job.add("node1", "node2")
    assert job.trains(0, steps=3) == ["node1", "node1", "node2", "node2"]
    job.add("node3")
    job.says("has its imports done")
    network.power_off("node1")
    assert job.trains(1, steps=3) == ["node3", "node3", "node2", "node2"] and job.redone(1) <= 2
    assert_it_ends_as_if_undisturbed(job, "fsdp", 4)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_the_weights_are_those_of_an_undisturbed_run(launch, how):
    job, network = launch(how, f"--restarts={2 * ROUNDS}", f"--nnodes={SIZE}")
    draw, idle = random.Random(how), [f"node{number}" for number in range(1, SIZE + 3)]
    job.add(*idle[:SIZE])
    hosts, idle, spares = job.trains(0, steps=3), idle[SIZE:], 0

    for number in range(ROUNDS):
        network.drop()
        job.add(*idle)
        job.says("has its imports done", times=(spares := spares + len(idle)))
        time.sleep(draw.uniform(0, 0.5))
        attempt, idle = latest_attempt(job) + 1, [draw.choice(hosts)]
        if number % 3 == 2:
            # Both sides still reach the rendezvous, and ask it for the spares.
            own, store = network.addresses[idle[0]], network.addresses["node0"]
            network.drop(
                f"ip saddr {own} ip daddr != {store}", f"ip daddr {own} ip saddr != {store}"
            )
            assert job.status(idle[0]) == 1
        else:
            network.power_off(idle[0])
        if number % 3 == 1:

            def newcomers(attempt=attempt, hosts=hosts):
                return {note["host"] for note in job.of_attempt("started", attempt)} - {*hosts}

            idle += job.until(newcomers, "the spare's start")
            time.sleep(draw.uniform(0, 0.3))
            network.power_off(idle[1])
            attempt += 1
        hosts = job.trains(attempt, steps=3)
        assert len(hosts) == SIZE and job.redone(attempt) <= 2, f"in round {number}"

    network.drop()
    assert_it_ends_as_if_undisturbed(job, how, SIZE)
