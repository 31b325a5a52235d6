"""Faults that no rank raises, and that only NCCL's progress shows."""

import pytest


def test_a_late_rank_times_out_and_nothing_aborts(run):
    job = run(
        """
        init()
        group = dist.new_group(timeout=timedelta(seconds=2))
        dist.barrier(group)
        with handler():
            if rank == 1:
                wait_for("handled", [0])
            dist.all_reduce(ones(), group=group)
            sync()
        """
    )
    job.assert_fault("timeout", [1], heard_by=[0, 1])
    assert job.statuses == [1, 1]


@pytest.mark.core
def test_a_timeout_that_the_script_changes_is_still_not_torchs(run):
    job = run(
        """
        init()
        x = ones()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        with handler():
            if rank == 1:
                # The phase outlasts the timeout, which torch would answer with an abort.
                with rankwatch.phase("slow", timeout="3s"):
                    note("slow")
                    wait_for("handled", [0])
            wait_for("slow", [1])
            dist.all_reduce(x)
            sync()
        """
    )
    job.assert_fault("timeout", [1], heard_by=[0, 1])
    assert job.notes("fault")[0]["at"] - job.notes("slow")[0]["at"] > 2.5
    assert job.statuses == [1, 1]


def test_an_asynchronous_error_is_a_comm_error(run):
    job = run(
        """
        init()
        with handler():
            if rank == 1:
                wait_for("handled", [0])
            dist.all_reduce(ones())
            gpu.fake_break_network()
            sync()
        """
    )
    job.assert_fault("comm_error", job.incident["culprits"], heard_by=[0, 1])
    assert "asynchronous error 6" in str(job.incident)
    assert job.statuses == [1, 1]


def test_a_silent_mismatch_fails_the_job(run):
    job = run(
        """
        init()
        dist.all_reduce(ones(dtype=[torch.float32, torch.int32][rank]))
        sync()
        """
    )
    assert (job.incident["kind"], job.incident["culprits"]) == ("mismatch", [0, 1])
    assert all(words in job.incident["summary"] for words in ["4 x float32", "4 x int32"])
    assert job.statuses == [1, 1]


@pytest.mark.slow
def test_an_endless_kernel_is_blamed(run):
    job = run(
        """
        init()
        x = ones()
        with handler():
            if rank == 1:
                gpu.fake_spin_for_ever()
            dist.all_reduce(x)
            sync()
        """,
        "--timeout=1s",
        "--grace=1s",
    )
    job.assert_fault("timeout", [1])
    assert "held up by a GPU kernel that runs before all_reduce" in job.cohort(1)["doing"]
    assert "waiting in all_reduce" in job.cohort(0)["doing"]


@pytest.mark.core
@pytest.mark.parametrize("split", ["new_group([0])", "split_group(split_ranks=[[0, 1]])"])
def test_a_split_waits_for_every_rank_and_the_late_one_is_named(run, split):
    job = run(
        f"""
        init(device_id=torch.device("cuda:0"))
        if rank == 1:
            wait_for("handled", [0])
        with handler():
            dist.{split}
        """,
        "--timeout=2s",
    )
    job.assert_fault("timeout", [1], heard_by=[0, 1])
