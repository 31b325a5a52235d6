"""Less usual ways to use NCCL, tested both on the real one and on the fake GPU."""

import pytest
import torch

ONE_QUEUE = "import os; os.environ['CUDA_DEVICE_MAX_CONNECTIONS'] = '1'\n"
NON_BLOCKING = "import os; os.environ['TORCH_NCCL_USE_COMM_NONBLOCKING'] = '1'\n"

BY_HAND = """
    init()
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    own = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    x = ones()
    own.allreduce([x]).wait()
    note("sum", value=x[0].item())
    wait_for("sum", range(size))
"""

needs_shrink = pytest.mark.skipif(
    not hasattr(torch.distributed, "shrink_group"), reason="this torch lacks it"
)


class Extras:
    """A subclass gives the fixture `run_after`, which puts lines before the job's imports."""

    @pytest.mark.parametrize(
        ("first", "wait"),
        [
            pytest.param("", "own.allreduce([x]).wait()", marks=pytest.mark.core, id="plain"),
            pytest.param(
                NON_BLOCKING, "own.allreduce([x]).wait()", marks=pytest.mark.slow, id="nb"
            ),
            pytest.param("", "graph.replay()", marks=pytest.mark.slow, id="graph"),
        ],
    )
    def test_a_cancelled_call_of_a_backend_made_by_hand_gives_fault(self, run_after, first, wait):
        job = run_after(
            first,
            BY_HAND
            + f"""
    if "graph" in {wait!r}:
        graph = captured(lambda: own.allreduce([x]).wait())
    let_others_block()
    with handler():
        if rank == 1:
            rankwatch.notify("on purpose")
            wait_for("handled", [0])
        {wait}
        note("garbage", value=x[0].item())
    with contextlib.suppress(rankwatch.Fault):
        torch.save(x, folder / "garbage")
            """,
        )
        job.assert_fault("declared", [1], heard_by=[0, 1])
        assert [note["value"] for note in job.notes("sum")] == [2, 2]
        assert [note["tainted"] for note in job.notes("fault")] == [True, True]
        assert job.noted("garbage") == []
        assert not (job.folder / "garbage").exists()
        assert job.statuses == [1, 1]

    @pytest.mark.slow
    def test_an_idle_backend_made_by_hand_taints_nobody_and_refuses_calls(self, run_after):
        job = run_after(
            "",
            BY_HAND
            + """
    if rank == 1:
        die()
    time.sleep(2)
    note("undisturbed")
    with handler():
        own.allreduce([x]).wait()
            """,
        )
        job.assert_fault("died", [1])
        assert (job.noted("undisturbed"), job.notes("fault")[0]["tainted"]) == ([0], False)

    def test_with_one_hardware_queue_work_passes_a_collective_that_waits(self, run_after):
        job = run_after(
            ONE_QUEUE,
            """
            init()
            x, source, copy = ones(), ones(), ones()
            for late in (False, True):
                if late and rank == 1:
                    wait_for("overlapped", [0])
                work = dist.all_reduce(x, async_op=True)
                copy.copy_(source)
                torch.cuda.current_stream().synchronize()
                if late:
                    note("overlapped")
                work.wait()
                sync()
            note("sum", value=x[0].item())
            # Nothing waits for this one, and it is still known to have ended.
            dist.all_reduce(x, async_op=True)
            let_others_block()
            if rank == 1:
                die()
            time.sleep(2)
            with handler():
                dist.all_reduce(x)
            """,
        )
        job.assert_fault("died", [1])
        assert [note["value"] for note in job.notes("sum")] == [4, 4]
        assert not job.notes("fault")[0]["tainted"]
        assert job.cohort(0)["doing"] == "running Python after all_reduce #4"

    @pytest.mark.core
    def test_one_rank_alone_may_estimate_a_collectives_time(self, run_after):
        job = run_after(
            "",
            """
            init()
            x = ones()
            if rank == 0:
                with dist._time_estimator(device=x.device) as estimate:
                    dist.all_reduce(x)
                assert estimate.estimated_time > 0
            dist.all_reduce(y := ones(8))
            assert (x[0].item(), y[0].item()) == (1, 2)
            dist.destroy_process_group()
            """,
        )
        job.assert_healthy()

    @needs_shrink
    @pytest.mark.slow
    @pytest.mark.parametrize("default", [False, True])
    def test_a_shrunk_group_is_watched_with_its_parents_timeout(self, run_after, default):
        job = run_after(
            "",
            f"""
            init(device_id=torch.device("cuda:0"))
            # Only some ranks are in this one, which changes torch's name for the shrunk group.
            dist.new_group([0, 1])
            parent = dist.group.WORLD if {default} else dist.new_group()
            dist.all_reduce(x := ones(), group=parent)
            sync()
            if rank == 0:
                wait_for("handled", [1, 2])
                sys.exit()
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5), parent)
            small = dist.shrink_group([0], parent)
            dist.all_reduce(x, group=small)
            if {default}:
                dist.all_reduce(ones(), group=dist.new_group([0, 1]))
            note("sum", value=x[0].item())
            with handler():
                if rank == 2:
                    wait_for("handled", [1])
                dist.all_reduce(x, group=small)
                sync()
            """,
            ranks=3,
        )
        job.assert_fault("timeout", [2], heard_by=[1, 2])
        assert [note["value"] for note in job.notes("sum")] == [6, 6]
        assert "waiting in all_reduce #2" in job.cohort(1)["doing"]

    @pytest.mark.slow
    def test_a_second_world_can_split_communicators_that_do_not_block(self, run_after):
        job = run_after(
            NON_BLOCKING,
            """
            def form():
                init(device_id=torch.device("cuda:0"))
                x = ones()
                for _ in range(3):
                    dist.all_reduce(x, group=(last := dist.new_group()))
                note("sum", value=x[0].item())
                return x, last

            for turn in range(2):
                x, last = form()
                with handler():
                    if rank == 1:
                        time.sleep(0.5)
                        rankwatch.notify("on purpose")
                    dist.all_reduce(x, group=last)
                    sync()
                dist.destroy_process_group()
            form()
            dist.destroy_process_group()
            """,
        )
        assert [note["value"] for note in job.notes("sum")] == [8] * 6
        assert (job.noted("fault"), job.statuses) == ([0, 0, 1, 1], [0, 0])
