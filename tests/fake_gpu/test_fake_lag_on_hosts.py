"""The host's copy lags on two hosts, which are launchers on loopback."""

import os
import signal

import pytest
from support.jobs import eventually, free_port, loopback_host

pytestmark = pytest.mark.slow

TRAINING = """
from lagging import *

# The fake NCCL of all hosts meets there.
os.environ["KIT_FOLDER"] = str(folder.parent)
state = begin()
cuda.fake_slow_the_bus(100)
if attempt < 2:
    train_until_lagging(state)
    note_once_it_counts(state)
if attempt == 0:
    die() if rank == 1 else dist.all_reduce(state.own[:1])
    state.commit()
for _ in range(10**6 if attempt == 1 else 3):
    step(state)
    note("step", step=state.step, attempt=attempt)
    time.sleep(0.02)
"""


def test_a_kill_loses_nothing_and_a_spare_takes_over_from_the_hosts_commit(start):
    port = free_port()

    def host(number):
        launcher, env = loopback_host(number, port)
        options = "--restarts=2", "--unreachable=5s"
        return start(TRAINING, *options, launcher=launcher, env=start.keywords["env"] | env)

    survivor, victim = host(1), host(2)
    eventually(lambda: victim.notes("step"), "steps after the kill")
    for job in (survivor, victim):
        resumed, counted = job.notes("resumed")[1], job.notes("counted")[0]
        assert (resumed["step"], resumed["gpu_slots"] >= 2) == (counted["step"], True)

    spare = host(3)
    eventually(lambda: spare.said("has its imports done"), "the spare")
    before = victim.notes("step")[-1]
    eventually(lambda: victim.notes("step")[-1]["at"] > before["at"] + 10, "a later copy")
    for pid in victim.living():
        os.kill(pid, signal.SIGSTOP)

    assert survivor.finish().statuses == spare.finish().statuses == [0]
    last = [job.notes("resumed")[-1] for job in (survivor, spare)]
    assert before["step"] < last[0]["step"] == last[1]["step"] <= victim.notes("step")[-1]["step"]
    assert all(note["is_whole"] for job in (survivor, spare) for note in job.notes("resumed"))
