"""A rank whose CUDA context is dead is noticed, and keeps working."""

import signal
from importlib.metadata import version

import pytest
from support.jobs import TIMEOUT
from support.nccl_cases import CERTAIN_ABORT, assert_poisoned_rank_cleans_up_and_talks

TORCH = tuple(int(part) for part in version("torch").split(".")[:2])


@pytest.mark.skipif(TORCH >= (2, 15), reason="its abort waits for a clean-up that hangs here")
def test_stock_pytorch_aborts(start):
    job = start(CERTAIN_ABORT, launcher="python")
    assert job.processes[1].wait(timeout=TIMEOUT) == -signal.SIGABRT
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


@pytest.mark.core
def test_the_poisoned_rank_cleans_up_and_talks(run):
    assert_poisoned_rank_cleans_up_and_talks(run, "assert")
