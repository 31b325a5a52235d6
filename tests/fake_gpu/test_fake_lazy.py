"""The backend `nccl-lazy`, which gives each pair of ranks a communicator of its own."""

import pytest
import torch
from support.nccl_cases import PLACES, assert_survivors_get_fault

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(
        not hasattr(torch.distributed, "ProcessGroupNCCLLazy"), reason="this torch lacks it"
    ),
]

LAZY = "kit.backend = 'nccl-lazy'"


def test_calls_are_recorded_with_true_ranks_and_timeouts_are_not_torchs(run):
    job = run(
        f"""
        {LAZY}
        init()
        pair = dist.new_group([1, 2], timeout=timedelta(seconds=2))
        x = ones(4, rank)
        dist.all_gather_into_tensor(ones(12), x)
        if rank:
            dist.send(x, 1, pair) if rank == 2 else dist.recv(x, 2, pair)
        note("received", value=x[0].item())
        with handler():
            if rank == 2:
                # The phase outlasts the timeout, which torch would answer with an abort.
                with rankwatch.phase("slow", timeout="4s"):
                    note("slow")
                    wait_for("handled", [1])
            wait_for("slow", [2])
            dist.recv(x, 2, pair) if rank == 1 else wait_for("handled", [1])
            dist.barrier()
        """,
        ranks=3,
    )
    job.assert_fault("timeout", [2], heard_by=[0, 1, 2])
    assert job.notes("fault")[0]["at"] - job.notes("slow")[0]["at"] > 3.5
    assert sorted(note["value"] for note in job.notes("received")) == [0, 2, 2]
    assert "waiting in recv #2 from rank 2" in job.cohort(1)["doing"]
    assert "all_gather(12 x float32)" in str(job.cohort(0)["calls"])
    assert job.statuses == [1, 1, 1]


def test_a_poisoned_rank_is_not_aborted_and_its_peer_stops_connecting(run):
    setup, wait = PLACES["first_transfer"]
    assert_survivors_get_fault(run, (f"{LAZY}; {setup}", wait), "assert")
