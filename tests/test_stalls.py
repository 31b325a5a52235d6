"""Ranks that are all stuck outside a collective are named, and ranks that work are left alone."""

import pytest

HANG = "threading.Event().wait()"


def test_work_is_no_stall_and_a_rank_in_the_store_is_no_culprit(run):
    job = run(
        f"""
        import subprocess

        init()
        until = time.monotonic() + 4
        while rank == 0 and time.monotonic() < until:
            pass
        spin = "import time\\nuntil = time.monotonic() + 4\\nwhile time.monotonic() < until: pass"
        if rank == 0:
            subprocess.run([sys.executable, "-c", spin])
            with rankwatch.phase("wait for requests", timeout="never"):
                time.sleep(4)
            note("worked")
        with handler():
            if rank == 0:
                {HANG}  # stuck
            dist.distributed_c10d._get_default_store().get("never set")
        """,
        "--timeout=2s",
        "--warn-after=never",
        "--grace=1s",
        ranks=2,
    )
    assert job.incident["time"] > job.notes("worked")[0]["at"] + 2
    job.assert_fault("stall", [0], heard_by=[0])
    assert job.place("# stuck") in job.incident["summary"]
    assert "inside the store" in job.cohort(1)["doing"]


def test_a_job_that_has_committed_restarts_and_the_same_line_gets_twice_the_time(run):
    job = run(
        f"""
        init()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        state = rankwatch.State(step=0)
        dist.barrier()
        state.commit()
        note("hangs")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "2":
            {HANG}
        """,
        "--restarts=2",
        ranks=1,
    )
    assert job.statuses == [0]
    assert [(found["kind"], found["culprits"]) for found in job.incidents] == [("stall", [0])] * 2
    assert job.incidents[1]["time"] >= job.notes("hangs")[1]["at"] + 4


@pytest.mark.slow
def test_other_jobs_get_one_warning_and_a_fault_only_past_a_phases_timeout(run):
    job = run(
        f"""
        init()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        dist.barrier()
        time.sleep(6)  # idle
        note("woke")
        with rankwatch.phase("load", timeout="2s"):
            {HANG}
        """,
        "--warn-after=3s",
        ranks=2,
    )
    (warning,) = job.said("no rank has made a call")
    assert f"ranks 0, 1 are at {job.place('# idle')}" in warning
    assert (job.incident["kind"], job.incident["culprits"]) == ("stall", [0, 1])
    assert job.noted("woke") == [0, 1]
    assert 'in phase "load", past its timeout' in job.incident["summary"]


@pytest.mark.slow
def test_a_rank_that_never_exits(run):
    body = f"init()\nif rank == 1:\n    threading.Thread(target=lambda: {HANG}).start()"
    job = run(body, "--timeout=2s", "--grace=1s", ranks=2)
    assert (job.incident["kind"], job.incident["culprits"]) == ("stall", [1])


@pytest.mark.slow
def test_a_loader_worker_behind_a_prefetch_thread_is_shown(run):
    job = run(
        f"""
        class Hung(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                time.sleep(600)  # in the loader

        init()
        if rank == 1:
            batches = iter(torch.utils.data.DataLoader(Hung(), num_workers=1))
            threading.Thread(target=next, args=[batches], daemon=True).start()
            {HANG}
        dist.barrier()
        """,
        "--timeout=3s",
        "--grace=1s",
        ranks=2,
    )
    assert f"its loader worker at {job.place('# in the loader')}" in job.incident["summary"]


def test_a_loop_that_swallows_the_fault_ends_after_the_grace(run):
    job = run(
        """
        init()
        if rank == 1:
            rankwatch.notify("bad batch")
        while True:
            with contextlib.suppress(RuntimeError):
                time.sleep(0.05)
                dist.all_reduce(ones())
        """,
        "--grace=1s",
        ranks=2,
    )
    assert (job.incident["kind"], job.statuses) == ("declared", [1, 1])
