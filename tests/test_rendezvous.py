"""How hosts agree on a new grouping, with threads for agents and a real store."""

import gc
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import timedelta

import pytest
from rankwatch._cli.elastic import regroup, trust
from rankwatch._cli.elastic.grouping import Grouping, Host, Progress, Report, Spare, address_of
from rankwatch._cli.elastic.regroup import Agreed, Evicted, Refused, Regrouping
from rankwatch._cli.elastic.rendezvous import Rendezvous
from support.jobs import TIMEOUT, eventually
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousStateError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True, scope="module")
def _end_the_stores():
    """A later test's loader worker would crash if it collected one."""
    yield
    gc.collect()


class Cluster:
    """Each letter is a host with one rank."""

    def __init__(self, seats, least, port=0):
        self.store = TCPStore("127.0.0.1", port, is_master=not port)
        self.limits = least, len(seats)
        self.agents, self.handlers, self.pool = {}, {}, ThreadPoolExecutor(16)
        self.first = Grouping(0, [self.add(letter).name for letter in seats], uses_state=True)
        self.agents[seats[0]].change(lambda view: view.begin(self.first) or True)
        for letter in seats:
            self.beat(letter, is_spare=False)

    def add(self, letter, token="secret"):
        store, backend = self.store, C10dRendezvousBackend(self.store, "job")
        self.handlers[letter] = handler = DynamicRendezvousHandler.from_backend(
            "job", store, backend, *self.limits, local_addr=letter, keep_alive_interval=int(TIMEOUT)
        )
        self.agents[letter] = Rendezvous(handler, token, TIMEOUT)
        return self.agents[letter]

    def beat(self, letter, is_spare):
        agent = self.agents[letter]
        agent.change(lambda view: view.beat(agent.name, is_spare))

    def host(self, letter):
        return Host(self.agents[letter].name, "default", 1, f"key of {letter}", {})

    def spare(self, letter, token="secret", is_alive=True):
        agent = self.add(letter, token)
        agent.post(f"spare/{agent.name}", asdict(Spare(self.host(letter), True)))
        self.beat(letter, is_spare=True)

        def wait():
            def seated():
                view = agent.read()
                return (view.is_closed or agent.name in view.grouping.seats) and view

            return self.regrouping(letter).join(eventually(seated, "a seat"))

        return self.pool.submit(wait) if is_alive else None

    def regrouping(self, letter):
        return Regrouping(self.agents[letter], lambda: ord(letter))

    def report(self, letter, lost="", **more):
        letters = [address_of(name) for name in self.first.seats]
        ranks, leaving = [letters.index(letter)], [letters.index(gone) for gone in lost]
        report = Report(self.host(letter), Progress("job", 0, 1), ranks, leaving, True)
        return replace(report, **{"has_commit": True, **more})

    def ask(self, letter, lost, **more):
        report, size = self.report(letter, lost, **more), len(self.first.seats)
        return self.pool.submit(self.regrouping(letter).ask, self.first, report, size)

    def close(self):
        def close(view):
            view.state.closed = True
            return True

        next(iter(self.agents.values())).change(close)
        self.pool.shutdown()


@pytest.fixture
def cluster(monkeypatch):
    clusters = []
    monkeypatch.setattr(trust, "_ROUNDS", 1)
    monkeypatch.setattr(regroup, "_HEAD_START", 0.05)
    yield lambda *args: clusters.append(Cluster(*args)) or clusters[-1]
    for made in clusters:
        made.close()


def seats(*futures):
    """Of the one grouping that all of these have agreed on."""
    outcomes = [future.result(TIMEOUT) for future in futures]
    assert all(isinstance(outcome, Agreed) for outcome in outcomes), outcomes
    ((number, names, port),) = {
        (agreed.grouping.round, tuple(agreed.grouping.seats), agreed.port) for agreed in outcomes
    }
    letters = "".join(map(address_of, names))
    assert number > 0 and port == ord(letters[0])
    return letters


@pytest.mark.parametrize(("lost", "expected"), [("m", "anz"), ("n", "maz"), ("z", "mna")])
def test_a_spare_takes_the_lost_seat_and_survivors_keep_theirs(cluster, lost, expected):
    hosts = cluster("mnz", 3)
    spare, unneeded = hosts.spare("a"), hosts.spare("b")
    asked = [hosts.ask(letter, lost) for letter in "mnz" if letter != lost]
    assert seats(spare, *asked) == expected and not unneeded.done()

    # torchrun itself reads the same.
    holder = hosts.handlers["a"]._state_holder
    holder.sync()
    assert (holder.state.round, holder.state.complete, holder.state.closed) == (1, True, False)
    ranks = {node.addr: rank for node, rank in holder.state.participants.items()}
    assert ranks == {letter: rank for rank, letter in enumerate(expected)}


def test_with_too_few_spares_the_survivors_move_up(cluster):
    hosts = cluster("mnop", 2)
    assert seats(hosts.spare("a"), hosts.ask("n", "mo"), hosts.ask("p", "mo")) == "npa"


def test_too_few_hosts_give_up_together_and_leave_the_rendezvous_open(cluster):
    hosts = cluster("mno", 3)
    hosts.spare("a", token="another", is_alive=False)
    outcomes = [asked.result(TIMEOUT) for asked in [hosts.ask("m", "o"), hosts.ask("n", "o")]]
    assert all(isinstance(outcome, Refused) and "3 hosts" in outcome.why for outcome in outcomes)
    assert hosts.agents["m"].read().is_in(0) and not hosts.agents["m"].read().is_closed
    assert hosts.agents["a"].read().is_foreign


@pytest.mark.parametrize("repeat", range(5))
def test_one_side_of_a_partition_goes_on(cluster, repeat):
    hosts = cluster("mnop", 2)
    sides = {"mn": "op", "op": "mn"} if repeat % 2 else {"op": "mn", "mn": "op"}
    asked = {side: [hosts.ask(letter, lost) for letter in side] for side, lost in sides.items()}
    (winner,) = [side for side in sides if isinstance(asked[side][0].result(TIMEOUT), Agreed)]
    assert seats(*asked[winner]) == winner
    assert all(isinstance(loser.result(TIMEOUT), Evicted) for loser in asked[sides[winner]])


def test_a_side_that_gives_up_does_not_stop_the_other(cluster):
    hosts = cluster("mno", 2)
    assert isinstance(hosts.ask("m", "no").result(TIMEOUT), Refused)
    assert seats(hosts.ask("n", "m"), hosts.ask("o", "m")) == "no"


def test_a_spare_that_has_died_is_passed_over(cluster):
    hosts = cluster("mn", 2)
    hosts.spare("a", is_alive=False)
    spare = hosts.spare("b")
    hosts.agents["m"].timeout = 2
    assert seats(hosts.ask("m", "n"), spare) == "mb"


def test_a_host_that_is_lost_before_it_reports_is_not_waited_for(cluster):
    hosts = cluster("mno", 1)
    asked = hosts.ask("m", "o")

    def expire(view):
        for node in view.state.last_heartbeats:
            if node.addr != "m":
                view.state.last_heartbeats[node] -= timedelta(seconds=4 * TIMEOUT)
        return True

    hosts.agents["o"].change(expire)
    assert seats(asked) == "m"


def test_an_unhealthy_host_is_in_the_grouping_without_a_seat(cluster):
    hosts = cluster("mn", 2)
    spare, healthy = hosts.spare("a"), hosts.ask("n", "m", are_lost=False)
    unhealthy = hosts.ask("m", "m", are_lost=False, is_healthy=False)
    assert seats(spare, healthy, unhealthy) == "an"
    assert unhealthy.result().grouping.leavers == [hosts.host("m")]


def test_a_host_whose_keeper_was_killed_keeps_its_seat(cluster):
    hosts = cluster("mn", 2)
    spare, report = hosts.spare("a"), hosts.report("n", dead=[1])
    follows = hosts.pool.submit(hosts.regrouping("n").follow, hosts.first, report, TIMEOUT)
    eventually(lambda: hosts.agents["m"].fetch("0/report", {report.host.name}), "its report")
    assert seats(hosts.ask("m", "n"), follows) == "mn" and not spare.done()


@pytest.mark.slow
def test_a_silent_store_is_a_refusal():
    serve = "import sys, torch.distributed as d; s = d.TCPStore('127.0.0.1', 0, is_master=True);"
    serve += "print(s.port, flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", serve], **pipes) as server:
        hosts = Cluster("mn", 1, int(server.stdout.readline()))
        hosts.agents["m"].timeout = 0.2
        os.kill(server.pid, signal.SIGSTOP)
        try:
            os.waitpid(server.pid, os.WUNTRACED)
            outcome = hosts.ask("m", "n").result(TIMEOUT)
        finally:
            os.kill(server.pid, signal.SIGCONT)
        hosts.agents["m"].timeout = TIMEOUT
        assert outcome == Refused("the rendezvous's store does not answer")
        assert hosts.agents["m"].read().is_in(0)


def test_a_state_with_other_classes_is_not_unpickled(cluster):
    hosts = cluster("mn", 1)
    holder = hosts.handlers["m"]._state_holder
    good, token = holder._backend.get_state()
    plain = C10dRendezvousBackend(hosts.store, "job")
    token = plain.set_state(pickle.dumps(ThreadPoolExecutor), token)[1]
    with pytest.raises(RendezvousStateError, match="ThreadPoolExecutor"):
        holder.sync()
    plain.set_state(good, token)
