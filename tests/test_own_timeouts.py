"""A timeout that the script asked for is torch's. Only if it goes uncaught is there a fault."""

import pytest


@pytest.mark.core
def test_caught_timeouts_keep_torchs_errors_and_commits_go_on(run):
    job = run(
        """
        init()
        probed, polled = dist.new_group(), dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), polled)
        state = rankwatch.State(step=0)
        if state.step == 0:
            if rank == 1:
                wait_for("handled", [0, 2])
            with handler():
                dist.monitored_barrier(probed, timeout=timedelta(seconds=1))
            if rank == 0:
                with handler():
                    dist.recv(ones(), 1, group=polled)
            dist.barrier()
            state.step = 1
            state.commit()
            state.commit()
            dist.barrier()
            if rank == 1:
                die()
        else:
            note("resumed")
        """,
        "--restarts=1",
    )
    errors = job.notes("error")
    assert sorted((note["rank"], note["type"]) for note in errors) == [
        (rank, "RuntimeError") for rank in (0, 0, 1, 2)
    ]
    assert "Timed out waiting" in [note["text"] for note in errors if note["rank"] == 0][1]
    assert (job.incident["kind"], job.noted("resumed")) == ("died", [0, 1, 2])


@pytest.mark.parametrize(
    "call",
    [
        "dist.monitored_barrier(side, timeout=timedelta(seconds=1))",
        pytest.param("dist.recv(ones(), 1, group=side)", marks=pytest.mark.slow),
    ],
)
def test_an_uncaught_one_names_the_late_rank(run, call):
    job = run(
        f"""
        init()
        side = dist.new_group(timeout=timedelta(seconds=5))
        if rank == 1:
            time.sleep(600)  # late
        {call}
        """,
        "--grace=1s",
        ranks=2,
    )
    assert (job.incident["kind"], job.incident["culprits"]) == ("timeout", [1])
    assert job.place("# late") in job.incident["summary"]
