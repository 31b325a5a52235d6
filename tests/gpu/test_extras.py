"""Less usual ways to use NCCL and the GPU."""

import pytest
from support.nccl_extras import NON_BLOCKING, ONE_QUEUE, Extras

pytestmark = pytest.mark.gpu


@pytest.fixture
def run_after(run):
    def run_after(first, body, *options, ranks=2):
        return run(body, *options, prelude=first + "from kit import *\n", ranks=ranks)

    return run_after


class TestOnNccl(Extras):
    pass


@pytest.mark.parametrize(("queues", "groups"), [(1, 2), (2, 3), (8, 9)])
def test_compute_passes_more_waiting_collectives_than_there_are_queues(run_after, queues, groups):
    job = run_after(
        f"import os; os.environ['CUDA_DEVICE_MAX_CONNECTIONS'] = '{queues}'\n",
        f"""
        init()
        groups = [(dist.new_group(), ones()) for _ in range({groups})]
        matrix = ones(1 << 16).view(256, 256)
        for late in (False, True):
            if late and rank == 1:
                wait_for("overlapped", [0])
            works = [dist.all_reduce(x, group=group, async_op=True) for group, x in groups]
            assert (matrix @ matrix)[0, 0].item() == 256
            if late:
                note("overlapped")
            sync()
        assert all(x[0].item() == 4 for _, x in groups)
        dist.destroy_process_group()
        """,
    )
    job.assert_healthy()


def test_a_fault_ends_a_split_that_does_not_block(run_after):
    job = run_after(
        NON_BLOCKING,
        """
        init(device_id=torch.device("cuda:0"))
        let_others_block()
        with handler():
            if rank == 1:
                rankwatch.notify("on purpose")
            dist.all_reduce(ones(), group=dist.new_group())
            sync()
        dist.destroy_process_group()
        note("destroyed")
        """,
    )
    job.assert_fault("declared", [1])
    assert (job.noted("destroyed"), job.statuses) == ([0, 1], [1, 1])


SYMMETRIC = """
    import torch.distributed._symmetric_memory as symm

    init(device_id=torch.device("cuda:0"))
    x, name = symm.empty(1024, device="cuda:0").fill_(1), dist.group.WORLD.group_name
    handle = symm.rendezvous(x, name)
    handle.barrier()
    assert torch.ops.symm_mem.one_shot_all_reduce(x, "sum", name)[0].item() == size
"""
SHARING = "import os; os.environ['TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES'] = '1'\n"


@pytest.mark.parametrize(
    ("first", "failure", "wait"),
    [
        ("", "raise ValueError", "handle.barrier(); dist.all_reduce(x); sync()"),
        ("", "die()", "handle.barrier(); handle.barrier(); x.cpu()"),
        ("", "die()", "handle.wait_signal(1); x.erfinv(); sync()"),
        ("", "die()", "torch.ops.symm_mem.one_shot_all_reduce(x, 'sum', name)[0].item()"),
        (ONE_QUEUE, "die()", "handle.barrier(); x.fill_(2); sync()"),
    ],
    ids=["barrier", "copy", "load", "operator", "one_queue"],
)
def test_a_survivor_in_a_kernel_of_symmetric_memory_gets_fault(run_after, first, failure, wait):
    job = run_after(
        SHARING + first,
        SYMMETRIC
        + f"""
    let_others_block()
    if rank == 1:
        {failure}
    with handler():
        {wait}
        note("garbage")
    try:
        handle.barrier()
    except rankwatch.Fault:
        note("refused", value=ones().sum().item())
    dist.destroy_process_group()
        """,
    )
    job.assert_fault("died" if "die" in failure else "exception", [1])
    assert (job.noted("garbage"), job.notes("fault")[0]["tainted"]) == ([], True)
    assert (job.notes("refused")[0]["value"], job.statuses[0]) == (4, 1)


def test_symmetric_memory_alone_raises_nothing(run_after):
    run_after(SHARING, SYMMETRIC + "    dist.destroy_process_group()").assert_healthy()


def test_the_job_ends_though_all_ranks_wait_for_an_endless_kernel(run_after):
    job = run_after(
        "",
        """
        init()
        x = ones()
        torch.cuda._sleep(1 << 50)
        dist.all_reduce(x)
        sync()
        """,
        "--timeout=3s",
        "--grace=1s",
    )
    assert job.incident["kind"] == "timeout"
    assert job.said("is stuck in GPU work that no abort can end")
    assert job.statuses == [1, 1]


def test_a_new_thread_can_make_a_call_or_replay_one(run_after):
    job = run_after(
        ONE_QUEUE,
        """
        init()
        x = ones()
        graph = captured(lambda: dist.all_reduce(x))
        for work in (lambda: dist.all_reduce(x), graph.replay):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        assert x[0].item() == 4
        del graph, work
        dist.destroy_process_group()
        """,
    )
    job.assert_healthy()
