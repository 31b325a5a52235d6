"""New workers resume from the agents' memory. Each agent and each rank is a process."""

import json
import multiprocessing
import os
import random
import types

import pytest
import torch
import torch._dynamo  # Once, and not in each rank or agent.
import torch.distributed.checkpoint
from rankwatch._state import handover
from rankwatch._state.adapters import loaders
from rankwatch._state.disk import restore, saver
from rankwatch._state.errors import StateError
from rankwatch._state.handover import commit_server, fetcher, local, saving
from rankwatch._state.start import Start
from support.jobs import TIMEOUT
from support.slots import Forked, Slots, on_ranks
from support.training import fingerprint, make, train
from test_saves import as_bytes, whole
from torchdata.stateful_dataloader import StatefulDataLoader

COMMIT = handover.Commit("first", "old", 0, 3)


class Host:
    """Its methods are those of the commit server in its agent."""

    def __init__(self, held, commit=COMMIT):
        def main():
            server = handover.CommitServer()
            server.hold(commit, {rank: slots.latest for rank, slots in held.items()})
            while True:
                name, arguments = theirs.recv()
                try:
                    theirs.send(getattr(server, name)(*arguments))
                except StateError as error:
                    theirs.send(str(error))

        self._pipe, theirs = multiprocessing.Pipe()
        self.agent = Forked(main)
        self.key = self.offer("127.0.0.1")["key"]

    def begin(self, name, *arguments):
        self._pipe.send((name, arguments))

    def result(self):
        assert self._pipe.poll(TIMEOUT), "the agent hangs"
        return self._pipe.recv()

    def __getattr__(self, name):
        return lambda *arguments: self.begin(name, *arguments) or self.result()


@pytest.fixture
def host(monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    made = []
    yield lambda *arguments: made.append(Host(*arguments)) or made[-1]
    for one in made:
        one.agent.kill()


def regroup(members, leavers=()):
    """Each member gets one rank. Returns the variables of each."""
    hosts = [*members, *leavers]
    plan = handover.plan(json.loads(json.dumps([one.offer("127.0.0.1") for one in hosts])))
    keys, size = [one.key for one in members], len(members)
    return [one.admit(plan, keys, [rank][: size - rank], size) for rank, one in enumerate(hosts)]


def start(variables, values, folder=None):
    os.environ.update(variables)
    loaders.follow(values)
    config = types.SimpleNamespace(resume=None, state_dir=folder, resume_anyway=False)
    return Start(values, config, None)


def commit_on_ranks(step):
    """`step(rank, commit)` runs in the old job. Returns the slots, and the ranks' results."""
    slots = [Slots() for _ in range(COMMIT.world_size)]

    def main(rank):
        def commit(values, begun):
            slots[rank].commit(values, **begun.notes() | {"commits": 2})

        return step(rank, commit)

    results = on_ranks(len(slots), main)
    for one in slots:
        one.count = 1
    return slots, results


def counting(step):
    """The slots of a job with no model."""
    values = [{"step": step, "own": rank} for rank in range(COMMIT.world_size)]
    return [Slots().commit(own, commits=step) for own in values]


def save_all(slots, folder, job="old"):
    savers = [
        Forked(saver.save, one.contents, folder, rank, len(slots), job, "save")
        for rank, one in enumerate(slots)
    ]
    assert [one.outcome() for one in savers] == [(None, None)] * len(slots)


def resume_counting(variables, folder=None):
    def main(rank):
        start(variables[rank], values := {"step": 0, "own": None}, folder)
        return values["step"], values["own"]

    return on_ranks(len(variables), main)


def build(how, rank):
    return make(how) | {"loader": StatefulDataLoader(range(9), shuffle=True), "own": 10 * rank}


def go_on(values, batches):
    drawn = (torch.rand(3).tolist(), random.random(), next(batches).item(), values["own"])
    return drawn, fingerprint(train(values, 2)["model"])


@pytest.mark.parametrize("how", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_a_spare_or_another_number_of_hosts_goes_on(how, host, tmp_path, capfd):
    def old(rank, commit):
        begun = start({}, values := build(how, rank))
        next(batches := iter(train(values, 2)["loader"]))
        values["own"] += 1
        commit(values, begun)
        return as_bytes(whole(values)), go_on(values, batches)

    def same_size(rank):
        start(variables[rank], values := build(how, rank), tmp_path)
        assert not os.environ.keys() & set(handover.VARIABLES)
        return as_bytes(whole(values)), go_on(values, iter(values["loader"]))

    def resized(rank):
        begun = start(variables[rank], values := build(how, rank), tmp_path)
        assert (as_bytes(whole(values)), values["own"]) == (expected[0][0], 10 * rank)
        Slots(origin=begun.name).commit(train(values, 1), **begun.notes()).save(tmp_path, "new")

    slots, expected = commit_on_ranks(old)
    save_all(slots, tmp_path)
    hosts = [host({rank: slots[rank], (rank - 1) % 3: slots[rank - 1]}) for rank in range(3)]
    hosts[0].agent.kill()
    hosts[0] = host({})
    variables = regroup(hosts)
    assert on_ranks(3, same_size) == expected
    assert "resuming from the hosts' memory, after 2 commits" in capfd.readouterr().err

    # Rank 0's copy is lost too, and only the spare has that state.
    hosts[1].agent.kill()
    variables = regroup([hosts[2], hosts[0]])
    on_ranks(2, resized)
    said = capfd.readouterr().err
    assert "the commit in memory is from 3 ranks, and this job has 2" in said
    assert "afresh: loader, own, the random generators." in said
    assert restore.choose(tmp_path, 0, 1).reader.manifest["commits"] == 3


@pytest.mark.slow
def test_a_rank_fetches_only_its_own_share_of_the_shards(host):
    def sharded(table):
        mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        shard = torch.distributed.tensor.distribute_tensor
        placed = [torch.distributed.tensor.Shard(dim) for dim in range(2)]
        return {"rows": shard(table, mesh, placed[:1]), "columns": shard(-table, mesh, placed[1:])}

    def old(rank, commit):
        commit(values := sharded(table), start({}, values))

    def grown(rank):
        def count(agent, room, *place):
            sizes.append(len(room))
            read_into(agent, room, *place)

        sizes, read_into, local.Agent.read_into = [], local.Agent.read_into, count
        start(variables[rank], values := sharded(torch.zeros_like(table)))
        assert values["rows"].full_tensor().equal(table)
        assert values["columns"].full_tensor().equal(-table)
        return sum(sizes)

    table = torch.arange(600.0 * 120).view(600, 120)
    slots, _ = commit_on_ranks(old)
    variables = regroup([host({rank: one}) for rank, one in enumerate(slots)] + [host({})])
    # A quarter of the rows, and the third of the columns that holds its own.
    assert on_ranks(4, grown)[0] < table.nbytes * (1 / 4 + 1 / 3) + 30_000


def test_the_plan_names_what_is_gone_and_mixes_nothing(host):
    slots, newer = counting(5), COMMIT._replace(name="second", round=1)
    first = [host({0: slots[0], 1: slots[1]}), host({2: slots[2]})]
    second = [host({0: slots[0]}, newer), host({1: slots[1], 2: slots[2]}, newer)]
    first, second = ([one.offer("127.0.0.1") for one in hosts] for hosts in (first, second))
    assert handover.plan(first + second) == handover.plan([*reversed(first + second)])
    assert handover.plan(first + second).commit == newer
    assert handover.plan(first + second[:1]).commit == COMMIT
    mixed = handover.plan([first[0], second[1]])
    assert mixed.commit is None
    assert mixed.reason == "the state of rank 0 is gone from every host that held it"


def test_a_host_that_leaves_stays_until_it_is_released_and_all_go_to_disk_without_it(
    host, tmp_path, capfd
):
    save_all(counting(3), tmp_path)
    slots = counting(5)
    members, leaver = [host({0: slots[0]}), host({1: slots[1]})], host({2: slots[2]})
    variables = regroup(members, [leaver])[:2]
    leaver.begin("linger", 10 * TIMEOUT)
    for _ in ("the first workers", "those after a warm restart"):
        assert resume_counting(variables, tmp_path) == [(5, None)] * 2
    assert not leaver._pipe.poll()
    members[0].release()
    leaver.result()

    members = [host({0: slots[0]}), members[1], host({})]
    plan = handover.plan([one.offer("127.0.0.1") for one in (*members, leaver)])
    leaver.agent.kill()
    keys = [one.key for one in members]
    variables = [one.admit(plan, keys, [rank], 3) for rank, one in enumerate(members)]
    capfd.readouterr()
    assert resume_counting(variables, tmp_path) == [(3, 0), (3, 1), (3, 2)]
    assert "the state of rank 2 cannot be had from any host's memory" in capfd.readouterr().err


def test_a_spare_is_known_to_be_cold_however_soon_its_fetch_ends(host, monkeypatch):
    monkeypatch.setattr(commit_server, "in_background", lambda work, rank: work(rank))
    at_hand = []
    for variables in regroup([host(dict(enumerate(counting(5)))), host({}), host({})]):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        at_hand.append(local.Ticket.take().at_hand)
    assert at_hand == [[0, 1, 2], [], []]


def test_a_host_that_was_not_admitted_reads_nothing(host, monkeypatch, capfd):
    monkeypatch.setattr(fetcher, "_TIMEOUT", 0)
    holder, outsider = host(dict(enumerate(counting(5)))), host({})
    plan = handover.plan([holder.offer("127.0.0.1")])
    holder.admit(plan, [holder.key], [0], 1)
    variables = outsider.admit(plan, [holder.key, outsider.key], [0], 1)
    assert resume_counting([variables]) == [(0, None)]
    assert "The job starts afresh" in capfd.readouterr().err


@pytest.mark.parametrize(("saved", "job"), [(6, "old"), (4, "later")])
def test_a_later_save_wins_over_what_a_host_has_kept(saved, job, host, tmp_path):
    save_all(counting(saved), tmp_path, job)
    variables = regroup([host({rank: one}) for rank, one in enumerate(counting(5))])
    assert resume_counting(variables, tmp_path) == [(saved, rank) for rank in range(3)]


def test_agents_save_what_they_hold_between_them(host, tmp_path, monkeypatch):
    slots = counting(5)
    monkeypatch.setattr(saving, "_TIMEOUT", 0)
    assert "with the state of rank 1" in host({0: slots[0], 2: slots[2]}).save(tmp_path)
    assert not os.listdir(tmp_path)

    monkeypatch.setattr(saving, "_TIMEOUT", TIMEOUT)
    hosts = [host({rank: slots[rank] for rank in ranks}) for ranks in [(0, 1), (1, 2), (2, 0), ()]]
    for one in hosts:
        one.begin("save", tmp_path)
    assert sorted(one.result() for one in hosts) == [False, False, False, True]
    assert hosts[0].save(tmp_path) is False
    assert sorted(os.listdir(tmp_path)) == ["latest", "save-00000001"]
    assert resume_counting([{}] * 3, tmp_path) == [(5, 0), (5, 1), (5, 2)]
