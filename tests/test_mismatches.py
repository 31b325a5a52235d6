"""Ranks may differ where the backend allows it, and nowhere else."""

import subprocess
import sys

import pytest
from support.jobs import free_port


@pytest.mark.core
def test_larger_buffers_and_raw_bytes_pass_and_hide_no_later_mismatch(run):
    job = run(
        """
        init()
        state = rankwatch.State(step=0)
        for step in range(30):
            dist.send(ones(3), 1) if rank == 0 else dist.recv(torch.zeros(8), 0)
            dist.send(ones(4), 0) if rank == 1 else dist.recv(ones(16, dtype=torch.int8), 1)
            dist.broadcast(ones(4) if rank == 0 else ones(16, dtype=torch.uint8), 0)
            sizes = [step % 3, 2] if rank == 0 else [1, 0]
            expected = [step % 3, 1] if rank == 0 else [2, 0]
            dist.all_to_all_single(ones(sum(expected)), ones(sum(sizes)), expected, sizes)
            dist.new_group([rank])
            dist.new_group([0, 1], use_local_synchronization=True) if step == 3 else None
            state.commit()
            time.sleep(0.02)
        assert rankwatch._native.await_check(60) and not rankwatch._native.has_unchecked_calls()
        note("legal")
        with handler():
            dist.broadcast(ones(dtype=[torch.float32, torch.int32][rank]), 0)
            assert not rankwatch._native.await_check(60)
            time.sleep(600)
        """,
        ranks=2,
    )
    assert job.noted("legal") == [0, 1]
    job.assert_fault("mismatch", [0, 1], heard_by=[0, 1])
    assert "4 x int32" in job.incident["summary"]


def test_a_mismatch_in_a_helper_names_the_callers(run):
    job = run(
        """
        def total(dtype):
            dist.all_reduce(ones(dtype=dtype))

        init()
        with handler():
            if rank == 1:
                total(torch.int32)  # odd
            else:
                total(torch.float32)  # usual
            time.sleep(600)
        """,
        ranks=2,
    )
    for rank, marker in enumerate(["# usual", "# odd"]):
        assert f"in total, called from {job.place(marker)}" in job.incident["summary"]
        assert job.cohort(rank)["stack"][0]["line"] == job.line(marker)


@pytest.mark.parametrize(
    "change", [pytest.param(-1, marks=pytest.mark.core), pytest.param(1, marks=pytest.mark.slow)]
)
def test_splits_that_disagree_name_the_sender_and_the_receiver(run, change):
    job = run(
        f"""
        init()
        with handler():
            for step in range(4):
                sizes, expected = [rank + 2] * 3, [2, 3, 4]
                sizes[2] += {change} * (rank == 1 and step == 3)
                dist.all_to_all_single(ones(9), ones(sum(sizes)), expected, sizes)  # call
            time.sleep(600)
        """,
        "--grace=2s",
    )
    assert (job.incident["kind"], job.incident["culprits"]) == ("mismatch", [1, 2])
    assert "rank 1 sends rank 2 another size" in job.incident["summary"]
    assert job.place("# call") in job.incident["summary"]


@pytest.mark.parametrize(
    ("ranks", "listed", "culprits"),
    [
        (3, "[0, 1, 2] if rank != 2 else [2]", [2]),
        pytest.param(4, "[0, 1] if rank < 2 else [2, 3]", [0, 1, 2, 3], marks=pytest.mark.slow),
    ],
)
def test_different_lists_for_new_group(run, ranks, listed, culprits):
    job = run(
        f"""
        init()
        with handler():
            dist.new_group({listed})  # lists
            time.sleep(600)
        """,
        "--grace=2s",
        ranks=ranks,
    )
    assert (job.incident["kind"], job.incident["culprits"]) == ("mismatch", culprits)
    assert job.incident["summary"].count(job.place("# lists")) == 2


def test_an_extra_commit_is_a_mismatch_and_all_ranks_resume_from_one_step(run):
    job = run(
        """
        init()
        side = dist.new_group()
        state = rankwatch.State(step=0)
        note("starts", step=state.step)
        while state.step < 6:
            # Another thread's calls have no place among the commits.
            other = threading.Thread(target=dist.all_reduce, args=[ones()], kwargs={"group": side})
            other.start() if rank == 0 else dist.all_reduce(ones(), group=side)
            dist.all_reduce(ones())  # step
            other.join() if rank == 0 else None
            state.step += 1
            state.commit()
            if state.step == 3 and rank == 0:
                state.commit()
        """,
        "--restarts=1",
        ranks=2,
    )
    assert (job.statuses, job.incident["kind"]) == ([0, 0], "mismatch")
    assert "commit() at different places" in job.incident["summary"]
    assert f"rank 0 called all_reduce at {job.place('# step')} after 4" in job.incident["summary"]
    assert sorted(note["step"] for note in job.notes("starts")) == [0, 0, 3, 3]


def test_an_exception_in_flight_is_the_first_cause_of_its_barrier(run):
    job = run(
        """
        init()
        try:
            if rank == 1:
                raise ValueError("no label")  # culprit
            dist.all_reduce(ones())
        finally:
            dist.barrier()
        """,
        ranks=2,
    )
    assert (job.incident["kind"], job.incident["culprits"]) == ("exception", [1])
    assert f"ValueError: no label at {job.place('# culprit')}" in job.incident["summary"]
    assert "]: ValueError: no label\n" in job.stderr


SHARED = """
import os, sys, time, torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

def share(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["SIDE_PORT"]), 2, rank == 0)
    details = (2, rank, [], dist.Backend("gloo"), store, "sync")
    group, _ = c10d._new_process_group_helper(*details, timeout=dist.default_pg_timeout)
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group
"""


@pytest.mark.slow
def test_a_group_with_a_process_outside_the_job(start):
    env = {"SIDE_PORT": str(free_port())}
    body = """
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            dist.broadcast(torch.ones(1 << 20), 0, group=share(0))
        dist.barrier()
    """
    job = start(body, ranks=2, env=env, prelude=SHARED)
    server = """
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = share(1)
time.sleep(2)
dist.broadcast(torch.ones(1 << 20), 0, group=group)
"""
    env["GLOO_SOCKET_IFNAME"] = "lo"
    subprocess.run([sys.executable, "-c", SHARED + server], env=env, check=True, timeout=120)
    job.finish().assert_healthy()
