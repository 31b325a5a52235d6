"""Three hosts and a spare meet faults of all kinds. `FAULTS=200` makes it a night."""

import contextlib
import itertools
import json
import os
import random

import pytest
import torch
from support import training
from support.elastic_jobs import ElasticJob, serve_a_store
from support.hosts import Hosts
from support.slots import on_ranks

pytestmark = pytest.mark.slow

#: What is done to the job, and the kind of its incident.
KINDS = {
    "flip": "diverged",
    "nan": "non_finite",
    "lost host": "unreachable",
    "kill": "died",
    "exception": "exception",
    "preemption": None,
    "hang": "timeout",
    "stall": "stall",
}
FAULTS = int(os.environ.get("FAULTS", 4))
HOSTS = ["node1", "node2", "node3", "node4"]
SIZE = 3
TRAINING = """
import training
host = os.uname().nodename
init(connect=False)
values = training.make("ddp") | {"scaler": torch.amp.GradScaler("cpu", enabled=False)}
state = rankwatch.State(**values)
dist.barrier()
hasty = dist.new_group(timeout=timedelta(seconds=5))
note("resumed", step=state.step, attempt=attempt, host=host)
with contextlib.suppress(rankwatch.Fault):
    while True:
        order = [None, None]
        if rank == 0 and (folder / "order").exists():
            order = json.loads((folder / "order").read_text())
            (folder / "order").unlink()
        dist.broadcast_object_list(order)
        own = order[0] if order[1] == rank else None
        if order[0] == "stop":
            break
        if order[0] == "stall":
            with rankwatch.phase("loading", timeout="3s"):
                time.sleep(600)
        if order[0] == "hang":
            time.sleep(600) if own else dist.barrier(hasty)
        if own == "kill":
            die()
        if own == "exception":
            raise ValueError("a bad read")
        training.learn(values, torch.full((4, 8), torch.nan) if own == "nan" else None)
        if own == "flip":
            state.model.module.first.weight.detach().view(torch.int32)[3, 3] ^= 1
        state.step += 1
        note("step", step=state.step, attempt=attempt)
        state.commit()
        time.sleep(0.2)
    note("done", step=state.step, weights=training.fingerprint(state.model))
"""


class Night:
    def __init__(self, job, network):
        self.job, self.network, self.launches = job, network, itertools.count()
        self.spares = 0
        self.launch()

    def launch(self):
        """Its attempts count from 0 again."""
        (self.job.folder / "notes").write_text("")
        self.job.options += (f"--rdzv-id=night{next(self.launches)}",)
        self.job.add(*HOSTS[:SIZE])
        self.attempt, self.hosts = 0, self.job.trains(0, steps=4)
        self.add_spare()

    def add_spare(self):
        self.network.drop()
        self.job.add(*{*HOSTS} - {*self.hosts})
        self.spares += 1
        self.job.says("has its imports done", times=self.spares)

    def order(self, what, rank=None):
        draft = self.job.folder / "draft"
        draft.write_text(json.dumps([what, rank]))
        draft.rename(self.job.folder / "order")

    def strike(self, what, rank):
        """Returns once the job trains again."""
        if what == "preemption":
            for launcher in self.job.launchers.values():
                launcher.terminate()
            self.job.finish()
            assert [self.job.status(host) for host in self.hosts] == [143] * SIZE
            return self.launch()
        if what == "lost host":
            self.network.power_off(self.hosts[rank])
        else:
            self.order(what, rank)
        self.attempt += 1
        self.hosts = self.job.trains(self.attempt, steps=4)
        assert self.job.redone(self.attempt) <= 2
        if what == "lost host":
            self.add_spare()


def test_each_verdict_is_right_and_the_weights_are_those_of_an_undisturbed_run(tmp_path):
    options = [f"--restarts={FAULTS}", f"--nnodes={SIZE}", "--rdzv-endpoint=node0", "--grace=8s"]
    options += ["--unreachable=3s", "--state-dir=state", "--rdzv-conf=keep_alive_interval=2"]
    draw = random.Random(0)
    plan = [*KINDS, *draw.choices(list(KINDS), k=FAULTS)][:FAULTS]
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Hosts(tmp_path)))
        network.build(len(HOSTS) + 1)
        serve_a_store(network, "node0")
        job = ElasticJob(tmp_path / "job", network, *options, body=TRAINING)
        stack.callback(job.close)
        night = Night(job, network)
        for number, what in enumerate(plan):
            rank, before = draw.randrange(SIZE), {*job.reports()}
            night.strike(what, rank)
            incidents = [json.loads(file.read_text()) for file in {*job.reports()} - before]
            found = [(one["kind"], one["culprits"], one["replay"]) for one in incidents]
            culprits = list(range(SIZE)) if what == "stall" else [rank]
            verdict = (KINDS[what], culprits, None if what == "lost host" else "passed")
            assert found == ([verdict] if KINDS[what] else []), f"at fault {number}, a {what}"
        night.order("stop")
        job.finish()
        assert not job.said("replicas have diverged")
        done = sorted(job.notes("done"), key=lambda note: note["rank"])

    def undisturbed(_):
        values = training.make("ddp") | {"scaler": torch.amp.GradScaler("cpu", enabled=False)}
        return training.fingerprint(training.train(values, done[0]["step"])["model"])

    assert [note["weights"] for note in done] == on_ranks(SIZE, undisturbed)
