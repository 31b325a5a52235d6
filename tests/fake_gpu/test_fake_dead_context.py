"""A rank whose CUDA context is dead is noticed, and keeps working."""

import signal
from importlib.metadata import version

import pytest
from support.jobs import PATIENCE

TORCH = tuple(int(part) for part in version("torch").split(".")[:2])

# The peer stays away, so the collective is pending when torch's watchdog next looks at it.
CERTAIN_ABORT = """
    init()
    x = ones()
    with handler():
        if rank == 1:
            work = dist.all_reduce(x, async_op=True)
            poison()
            sync()
        wait_for("handled", [1])
        dist.all_reduce(x)
        sync()
    if rank == 1:
        # From torch 2.15, an error that this thread meets is one for the watchdog to abort on.
        with contextlib.suppress(RuntimeError):
            work.wait()
    # Nothing shows that the watchdog has looked. It does so at least once a second.
    time.sleep(2)
    note("alive")
"""


@pytest.mark.skipif(TORCH >= (2, 15), reason="its abort waits for a clean-up that hangs here")
def test_stock_pytorch_aborts(start):
    job = start(CERTAIN_ABORT, launcher="python")
    assert job.processes[1].wait(timeout=PATIENCE) == -signal.SIGABRT
    assert "device-side assert" in job.stderr
    assert 1 not in job.noted("alive")


@pytest.mark.core
def test_both_ranks_live_on_and_the_report_has_the_assertion(run):
    job = run(CERTAIN_ABORT)
    job.assert_fault("cuda_error", [1])
    assert job.noted("alive") == sorted(job.noted("fault") + job.noted("error")) == [0, 1]
    assert job.statuses == [1, 1]
    assert "Aborting process" not in job.stderr
    assert "Assertion `index < size` failed" in str(job.incident)
    assert any(line.startswith("table.cu:7") for line in job.stderr.splitlines())


def test_a_poisoned_rank_that_never_syncs_is_noticed(run):
    job = run(
        """
        init()
        let_others_block()
        if rank == 1:
            poison("address")
            wait_for("handled", [0])
            sys.exit()
        with handler():
            dist.all_reduce(ones())
            sync()
        """
    )
    job.assert_fault("cuda_error", [1])
    assert "illegal memory access" in job.incident["summary"]
    assert job.statuses == [1, 1]


@pytest.mark.core
def test_the_poisoned_rank_cleans_up_and_talks(run):
    job = run(
        """
        init()
        side = torch.cuda.Stream()
        pinned = torch.ones(1 << 16).pin_memory()
        with torch.cuda.stream(side):
            copied = pinned.to("cuda", non_blocking=True)
        shared = ones(1 << 16)
        shared.record_stream(side)
        let_others_block()
        with handler():
            if rank == 1:
                poison()
                sync()
            dist.all_reduce(shared)
            sync()
        del pinned, copied, shared
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        messages = [None] * size
        dist.all_gather_object(messages, f"hello from {rank}")
        note("talked", messages=messages)
        dist.destroy_process_group()
        """
    )
    job.assert_fault("cuda_error", [1])
    hellos = ["hello from 0", "hello from 1"]
    assert [note["messages"] for note in job.notes("talked")] == [hellos] * 2
    assert job.statuses == [0, 0]
