"""Less usual ways to use NCCL, and what happens when a cancel cannot do its work."""

import pytest
from support.nccl_extras import BY_HAND, Extras


@pytest.fixture
def run_after(run, start):
    prelude = start.keywords["prelude"]
    return lambda first, body, **more: run(body, prelude=first + prelude, **more)


class TestOnTheFakeGpu(Extras):
    pass


@pytest.mark.slow
def test_the_error_of_a_backend_made_by_hand_is_left_to_its_owner(run_after):
    job = run_after(
        "import os; os.environ['TORCH_NCCL_BLOCKING_WAIT'] = '1'\n",
        BY_HAND
        + """
    if rank == 0:
        gpu.fake_break_network()
        with handler():
            own.allreduce([x]).wait()
    wait_for("handled", [0])
    os._exit(0)
        """,
    )
    assert "NCCL error" in job.notes("error")[0]["text"]
    job.assert_healthy()


def test_a_rank_that_can_start_no_thread_still_cancels_and_polls_once_it_can(run):
    job = run(
        """
        gpu.fake_refuse_threads(rank == 1)
        init()
        x = ones()
        gpu.fake_refuse_threads(rank == 0)
        let_others_block()
        if rank == 1:
            ones()
            poison("address")
            wait_for("handled", [0])
            sys.exit()
        with handler():
            dist.all_reduce(x)
            sync()
        dist.destroy_process_group()
        note("destroyed")
        """
    )
    job.assert_fault("cuda_error", [1])
    assert len(job.said("cannot start a thread to look for CUDA errors")) == 1
    assert (job.noted("destroyed"), job.statuses) == ([0], [1, 1])


UNABORTABLE = """
    init()
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        gpu.fake_ignore_aborts()
        dist.broadcast(ones(), 1 - rank)
    sync()
    note("finished")
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_job_ends_though_all_ranks_are_in_work_that_no_abort_ends(run):
    job = run(UNABORTABLE, "--grace=1s")
    assert job.incident["kind"] == "mismatch"
    assert job.said("is stuck in GPU work that no abort can end")
    assert (job.noted("finished"), job.statuses) == ([], [1, 1])


@pytest.mark.slow
def test_the_job_restarts_though_all_ranks_are_in_work_that_no_abort_ends(run):
    job = run(UNABORTABLE, "--grace=1s", "--restarts=1", launcher="run")
    assert (job.noted("finished"), job.statuses) == ([0, 1], [0])


@pytest.mark.slow
def test_another_threads_wait_does_not_hide_that_the_script_waits_for_its_gpu(run):
    job = run(
        """
        def look_in():
            time.sleep(0.3)
            side.synchronize()

        init()
        side = torch.cuda.Stream()
        with handler():
            if rank == 1:
                gpu.fake_spin_for_ever()
                threading.Thread(target=look_in).start()
                sync()
            dist.all_reduce(ones())
            sync()
        """,
        "--timeout=2s",
        "--grace=1s",
    )
    job.assert_fault("timeout", [1])
    assert job.cohort(1)["doing"] == "waiting for a GPU kernel after all_reduce #1"
