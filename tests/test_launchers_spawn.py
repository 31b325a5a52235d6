"""Ranks that the script starts itself."""

import sys

import pytest
from support.jobs import RANKWATCH, free_port

SCRIPT = """
import kit, multiprocessing, rankwatch
from kit import *

def train(rank):
    kit.rank, kit.size = rank, 2
    {install}
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A sidecar cannot hold the parent back.
    rankwatch.on_fault(lambda fault: (time.sleep(1), note("called")))
    init(init_method="tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    if rank == 1:
        {failure}  # fails
    with handler():
        dist.barrier()

if __name__ == "__main__":
    {launch}
"""
SPAWN = "torch.multiprocessing.spawn(train, nprocs=2)"
FORK = "[multiprocessing.get_context('fork').Process(target=train, args=[rank]).start() for rank in (0, 1)]"  # noqa: E501


@pytest.fixture
def spawned(run):
    def spawned(launch, failure, launcher=(sys.executable,), install="rankwatch.install()"):
        body = SCRIPT.format(launch=launch, failure=failure, install=install, port=free_port())
        return run(body, prelude="", launcher=list(launcher), ranks=2)

    return spawned


@pytest.mark.parametrize(
    "launch", [pytest.param(SPAWN, marks=pytest.mark.slow), FORK], ids=["spawn", "fork"]
)
def test_an_exception_that_the_wrapper_catches_is_reported(spawned, launch):
    job = spawned(launch, "raise ValueError('a bad batch')")
    job.assert_fault("exception", [1])
    assert "ValueError: a bad batch" in job.incident["summary"]
    assert job.own_line(1) == job.line("# fails")
    assert job.noted("called") == [0, 1]
    assert "\nValueError: a bad batch" in job.stderr


@pytest.mark.slow
def test_a_killed_rank_is_reported(spawned):
    job = spawned(SPAWN, "die()")
    job.assert_fault("died", [1])
    assert "SIGKILL" in job.incident["summary"]
    assert job.statuses == [1]


@pytest.mark.slow
def test_a_script_needs_no_change_under_exec(spawned):
    launcher = [*RANKWATCH, "exec", "--", sys.executable]
    spawned(SPAWN, "1 / 0", launcher, install="").assert_fault("exception", [1])


@pytest.mark.slow
@pytest.mark.parametrize("launch", [SPAWN, FORK], ids=["spawn", "fork"])
def test_a_healthy_job_is_untouched(spawned, launch):
    job = spawned(launch, "pass")
    job.assert_healthy()
    assert job.noted("passed") == [0, 1]


@pytest.mark.slow
def test_forks_of_a_watched_process_say_that_they_are_not_watched(spawned):
    job = spawned(FORK, "pass", [*RANKWATCH, "exec"])
    assert (job.statuses, job.noted("passed")) == ([0], [0, 1])
    assert len(job.said("cannot be watched")) == 2
