"""A dead CUDA context no longer aborts the process, under any of PyTorch's settings."""

import signal

import pytest
from support.nccl_cases import CERTAIN_ABORT

pytestmark = pytest.mark.gpu


def test_stock_pytorch_aborts(start):
    job = start(CERTAIN_ABORT, ranks=2, launcher="python")
    assert job.processes[1].wait(timeout=120) == -signal.SIGABRT
    assert 1 not in job.noted("alive")


@pytest.mark.parametrize("monitoring", ["0", "1"])
@pytest.mark.parametrize("handling", ["", "2"])
def test_both_ranks_live_on(run, handling, monitoring):
    env = {"TORCH_NCCL_ENABLE_MONITORING": monitoring}
    env |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling} if handling else {}
    job = run(CERTAIN_ABORT, ranks=2, launcher="run", env=env)
    job.assert_fault("cuda_error", [1])
    assert job.noted("alive") == [0, 1]
    assert len(job.notes("fault") + job.notes("error")) == 2


def test_observe_keeps_the_poisoned_rank_alive(start):
    job = start(CERTAIN_ABORT, ranks=2, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    assert job.processes[1].wait(timeout=120) == 0
    assert "device-side assert" in job.notes("error")[0]["text"]
    assert (job.incident["kind"], job.incident["policy"]) == ("cuda_error", "observe")
    assert job.notes("fault") == []


@pytest.mark.parametrize(("handling", "policy"), [("1", "teardown"), ("3", "kill")])
def test_the_policy_ends_the_workers(run, handling, policy):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling}
    job = run(CERTAIN_ABORT + "    time.sleep(600)", "--grace=3s", ranks=2, launcher="run", env=env)
    assert (job.incident["kind"], job.incident["policy"]) == ("cuda_error", policy)
    assert job.noted("handled") == ([0, 1] if policy == "teardown" else [])
    assert "SIGABRT" not in job.stderr
    assert "terminate called" not in job.stderr


def test_variables_that_the_script_sets_do_not_bring_the_abort_back(run):
    prelude = "import os\nos.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING'] = '3'\nfrom kit import *\n"
    job = run(CERTAIN_ABORT, ranks=2, prelude=prelude)
    job.assert_fault("cuda_error", [1])
    assert job.noted("alive") == [0, 1]


def test_a_flight_recorder_dump_is_still_written(run, tmp_path):
    env = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1", "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/dump_"}
    run(CERTAIN_ABORT, ranks=2, env=env).assert_fault("cuda_error", [1])
    assert all(b"all_reduce" in (tmp_path / f"dump_{rank}").read_bytes() for rank in (0, 1))
