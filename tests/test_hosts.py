"""torchrun on several hosts, and what the network between them can do."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import sockets
from support.host_jobs import PEER_PORTS, HostsJob
from support.hosts import Hosts
from support.jobs import eventually

pytestmark = pytest.mark.slow

TRAINING = """
init(connect=False)
state = rankwatch.State(step=0, total=0)
note("resumed", step=state.step, attempt=attempt, clock=time.time(), host=os.uname().nodename)
with handler():
    while True:
        part = torch.tensor([state.step + rank, int((folder / "stop").exists())])
        dist.all_reduce(part)
        state.total += part[0].item()
        state.step += 1
        state.commit()
        note("step", step=state.step)
        if part[1]:
            break
        time.sleep(0.05)
    expected = sum(step + peer for step in range(state.step) for peer in range(size))
    note("done", is_right=state.total == expected)
"""
SAVING = ["--state-dir=state", "--save-every=1s", "--unreachable=3s"]
PEER_TRAFFIC = [f"tcp {end} {PEER_PORTS}" for end in ("sport", "dport")]


@pytest.fixture
def network(tmp_path):
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("a network of hosts needs root, iproute2 and nftables")
    network = Hosts(tmp_path)
    yield network
    network.close()


@pytest.fixture
def launch(network, tmp_path):
    jobs = []

    def launch(*options, **more):
        jobs.append(HostsJob(tmp_path / f"job{len(jobs)}", network, TRAINING, *options, **more))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.close()


def trains(job, steps=5):
    """Waits until the job has made so many more steps."""
    goal = len(job.notes("step")) + steps * job.ranks

    def reached():
        assert None in job.statuses, "the job has ended"
        return len(job.notes("step")) >= goal

    eventually(reached, "training to go on")


def has_saved(job):
    eventually(lambda: list(job.folder.glob("state/save-*")), "a save")


def assert_ends_right(job, statuses=slice(None)):
    (job.folder / "stop").touch()
    assert set(job.finish().statuses[statuses]) == {0}
    assert [note["is_right"] for note in job.notes("done")] == [True] * job.ranks


def assert_resumed_from_a_save(job):
    (step,) = {note["step"] for note in job.notes("resumed")[-job.ranks :]}
    assert step > 0


@pytest.mark.parametrize(("rendezvous", "ipv6"), [("static", False), ("c10d", True)])
def test_each_host_reports_a_death_and_restarts_warm(network, launch, rendezvous, ipv6):
    network.build(2, ipv6)
    job = launch("--restarts=1", "--report-dir=reportsHOST", each=2, rendezvous=rendezvous)
    trains(job)
    keepers = [job.pid("keeper", rank) for rank in range(4)]
    for note in job.notes("resumed"):
        ((address, port),) = sockets.listening(keepers[note["rank"]])
        assert address == network.addresses[note["host"]] and port in (29700, 29701)
    host = next(note["host"] for note in job.notes("resumed") if note["rank"] == 3)
    os.kill(job.pid("worker", 3), signal.SIGKILL)
    eventually(lambda: len(job.notes("resumed")) == 8, "the restart")
    assert_ends_right(job)

    heard = sorted((note["rank"], note["kind"], note["culprits"]) for note in job.notes("fault"))
    assert heard == [(rank, "died", [3]) for rank in range(3)]
    assert len(job.said("rankwatch: died: rank 3")) == len(job.said("from the last commit")) == 2
    first, second = (json.loads(file.read_text()) for file in job.reports("reports?"))
    assert first == second and first["culprit_hosts"] == [host]
    assert {note["keeper"] for note in job.notes("pid")} == set(keepers)
    assert_resumed_from_a_save(job)


def with_clocks_off_by(seconds, folder):
    source, library = Path(__file__).parent / "support/skew.c", folder / f"skew{seconds}.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-DSKEW={seconds}", source, "-o", library], check=True
    )
    return ["unshare", "--time", f"--monotonic={abs(seconds)}", "env", f"LD_PRELOAD={library}"]


def test_a_bad_network_and_bad_clocks_raise_nothing(network, launch, tmp_path):
    limit = 9
    network.build(3)
    prefixes = {1: with_clocks_off_by(420, tmp_path), 2: with_clocks_off_by(-240, tmp_path)}
    job = launch(f"--unreachable={limit}", prefixes=prefixes)
    trains(job)
    clocks = [note["clock"] for note in job.notes("resumed")]
    assert max(clocks) - min(clocks) > 600

    network.drop("numgen random mod 100 < 5")
    eventually(lambda: network.dropped >= 150, "packets to be lost")
    trains(job)

    # TCP alone would be silent for 12 s after this.
    network.cut_off("node0")
    time.sleep(6.6)
    network.drop()
    trains(job)

    link = "ip saddr {{ {0}, {1} }} ip daddr {{ {0}, {1} }}".format(*network.addresses.values())
    for matches in ([f"{link} {match}" for match in PEER_TRAFFIC], PEER_TRAFFIC):
        assert not job.said()
        network.drop(*matches)
        deadline = time.monotonic() + limit + 2
        while time.monotonic() < deadline:
            trains(job)
        assert network.dropped
    network.drop()
    trains(job, 20)

    assert_ends_right(job)
    assert not job.incidents and job.said() == job.said("commits are skipped")


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_the_host_with_the_store_vanishes(network, launch, rendezvous):
    network.build(4)
    job = launch(*SAVING, "--rdzv-conf=read_timeout=30", hosts=3, rendezvous=rendezvous)
    has_saved(job)
    assert next(note["host"] for note in job.notes("resumed") if note["rank"] == 0) == "node0"
    earliest = time.time()
    network.cut_off("node0")
    latest = time.time()
    network.power_off("node0")
    job.finish()

    assert 0 not in job.statuses
    assert (job.incident["kind"], job.incident["culprits"]) == ("unreachable", [0])
    assert job.incident["culprit_hosts"] == ["node0"]
    assert job.noted("fault") == job.noted("handled") == [1, 2]
    assert all(earliest + 3 <= note["at"] <= latest + 4 for note in job.notes("fault"))
    assert {note["report"] for note in job.notes("fault")} == set(map(str, job.reports()))
    assert len(job.said("rankwatch: unreachable: rank 0")) == 2

    job.processes = [job.launch(host, host - 1, master=1) for host in (1, 2, 3)]
    trains(job)
    assert_ends_right(job)
    assert_resumed_from_a_save(job)


def test_torchrun_goes_on_from_the_save_when_a_lost_host_is_replaced(network, launch):
    network.build(3)
    job = launch(*SAVING, "--max-restarts=2", hosts=2, rendezvous="c10d")
    has_saved(job)
    network.power_off("node1")
    job.wait_for("handled", [0])
    job.processes.append(job.launch(2))
    eventually(lambda: len(job.notes("resumed")) == 4, "the restart")
    assert_ends_right(job, statuses=slice(0, None, 2))
    assert (job.incident["kind"], job.incident["culprit_hosts"]) == ("unreachable", ["node1"])
    assert_resumed_from_a_save(job)


def test_both_sides_of_a_long_partition_end_and_the_save_is_whole(network, launch):
    network.build(2)
    job = launch(*SAVING, "--restarts=1")
    has_saved(job)
    network.cut_off("node1")
    job.finish()

    assert job.statuses == [1, 1] and job.noted("handled") == [0, 1]
    assert [file.stem.rsplit("-", 1)[1] for file in job.reports()] == ["side0", "side1"]
    verdicts = [(incident["kind"], incident["culprits"]) for incident in job.incidents]
    assert verdicts == [("unreachable", [1]), ("unreachable", [0])]

    network.drop()
    job.processes = [job.launch(host) for host in (0, 1)]
    trains(job)
    assert_ends_right(job)
    assert_resumed_from_a_save(job)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"NCCL_SOCKET_IFNAME": "^lo,wi", "GLOO_SOCKET_IFNAME": "wire"}, "10.98.0.1"),
        ({"NCCL_SOCKET_IFNAME": "=sp,wire"}, "fd99::1"),
        ({"GLOO_SOCKET_IFNAME": "spare"}, "10.98.0.1"),
    ],
)
def test_keepers_listen_on_the_interface_that_is_named(network, start, variables, expected):
    network.build(1, ipv6=True)
    job = start(
        "serve()", prelude="from bare import *\n", prefix=network.on("node0"), env=variables
    )
    job.wait_for("pid")
    for rank in range(job.ranks):
        assert [address for address, _ in sockets.listening(job.pid("keeper", rank))] == [expected]
    os.kill(job.pid("worker", 1), signal.SIGKILL)
    job.wait_for("handled", [0, 2])
