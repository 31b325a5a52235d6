"""Copies of commits between hosts: what they send, what memory they take, and what they delay."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import sockets
from support.host_jobs import PEER_PORTS, HostsJob
from support.hosts import Hosts
from support.jobs import eventually

pytestmark = pytest.mark.slow

MIB = 1 << 20
LOGGED = {"RANKWATCH_LOG": "rankwatch_keeper::copies=debug"}
#: Replicas of 12 MB in 6,000 tensors, and from the file `shard` on, 1 MB of a rank's own.
TRAINING = """
init(connect=False)
torch.manual_seed(0)
weights = {f"layers.{number}.weight": torch.rand(501) for number in range(6000)}
torch.manual_seed(rank)
state = rankwatch.State(step=0, weights=weights, shard=torch.zeros(1 << 18))
while True:
    orders = torch.tensor([int((folder / name).exists()) for name in ("stop", "shard")])
    dist.all_reduce(orders)
    torch._foreach_add_(list(state.weights.values()), 1.0)
    if orders[1]:
        state.shard.uniform_()
    state.step += 1
    state.commit()
    note("step", step=state.step)
    if orders[0]:
        break
"""
#: Rank 1 has 200 MiB free, of which 80 must stay so. The State changes its size at step 6.
TIGHT = """
from rankwatch import _native
from rankwatch._runtime import link

def sizes():
    return [os.fstat(slot).st_size >> 20 for slot in link.connection.slots]

def grow_slots(_, *arguments, real=_native.grow_slots):
    free = 200 - sum(sizes()) if rank == 1 else 9999
    proc = folder / f"proc{{rank}}"
    proc.mkdir(exist_ok=True)
    (proc / "meminfo").write_text(f"MemTotal: 1 kB\\nMemAvailable: {{free << 10}} kB\\n")
    real(proc, *arguments)

_native.grow_slots = grow_slots
init(connect=False)
state = rankwatch.State(step=0, values=None)
note("resumed", step=state.step, total=state.step and state.values.sum().item())
while state.step < 12:
    dist.barrier()
    if (attempt, state.step, rank) == (0, 10, 1):
        note("slots", sizes=sizes())
        die()
    state.step += 1
    mib = {first} if state.step < 6 else {later}
    state.values = torch.full([mib << 17], state.step, dtype=torch.int64)
    state.commit()
    if state.step == 5 and rank == 1:
        note("slots", sizes=sizes())
"""


@pytest.fixture
def launch(tmp_path):
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("a network of hosts needs root, iproute2 and nftables")
    network, jobs = Hosts(tmp_path), []
    network.build(2)

    def launch(body, *options):
        jobs.append(HostsJob(tmp_path / "job", network, body, *options, env=LOGGED))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.close()
    network.close()


def copies(job):
    """The number of each commit that a rank has copied, with the bytes that it sent."""
    found = re.findall(r"a commit is copied .*count: (\d+) } bytes=(\d+)", job.stderr)
    return [(int(count), int(size)) for count, size in found]


def steps(job):
    return max((note["step"] for note in job.notes("step")), default=0)


def test_replicas_are_not_sent_and_stalled_copies_hold_up_no_step(launch):
    job = launch(TRAINING)
    eventually(lambda: len(copies(job)) >= 6, "three copies of each rank")
    sizes = [size for _, size in sorted(copies(job))]
    assert max(sizes[:2]) < 300_000 and max(sizes[2:]) < 50_000
    keeper = job.pid("keeper", 0)
    assert len(sockets.listening(keeper)) == 1
    threads = Path(f"/proc/{keeper}/task").iterdir()
    nice = {
        (thread / "comm").read_text().strip(): os.getpriority(os.PRIO_PROCESS, int(thread.name))
        for thread in threads
    }
    own = os.getpriority(os.PRIO_PROCESS, 0)
    assert nice["rankwatch-send"] == nice["rankwatch-hold"] == min(own + 5, 19)
    assert os.getpriority(os.PRIO_PROCESS, keeper) == own

    # Only copies fill whole packets.
    job.network.drop(f"tcp dport {PEER_PORTS} meta length > 1200")
    (job.folder / "shard").touch()
    stalled_at = steps(job)
    eventually(lambda: job.network.dropped and steps(job) > stalled_at + 10, "training to go on")
    assert max(copies(job))[0] <= stalled_at + 2
    job.network.drop()
    eventually(lambda: max(copies(job))[0] > stalled_at + 10, "the copies to catch up")
    assert MIB < max(copies(job))[1] < MIB + 100_000

    (job.folder / "stop").touch()
    assert (job.finish().statuses, job.said("warning")) == ([0, 0], [])


@pytest.mark.parametrize(
    ("first", "later", "before"), [(45, 45, [46, 46, 0, 0]), (19, 55, [20, 20, 20, 20])]
)
def test_a_job_that_fits_only_without_copies_warns_once_and_goes_on(launch, first, later, before):
    job = launch(TIGHT.format(first=first, later=later), "--restarts=1").finish()
    assert job.statuses == [0, 0]
    assert [note["sizes"] for note in job.notes("slots")] == [before, [later + 1] * 2 + [0, 0]]
    assert [note["total"] for note in job.notes("resumed")] == [0, 0] + [10 * later << 17] * 2
    (warning,) = job.said("warning")
    assert "rank 1 has no memory for two more snapshots" in warning


def test_a_job_on_one_host_takes_no_memory_for_copies(run):
    body = """
    from rankwatch._runtime import link
    count(3)
    note("slots", sizes=[os.fstat(slot).st_size >> 20 for slot in link.connection.slots])
    """
    job = run(body, ranks=2, prelude="from counting import *\n")
    assert [note["sizes"] for note in job.notes("slots")] == [[2, 2, 0, 0]] * 2
