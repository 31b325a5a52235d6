"""The other rank gets `Fault` wherever it waits in NCCL."""

import pytest
from support.nccl_cases import PLACES, Survivors, assert_survivors_get_fault


class TestOnTheFakeGpu(Survivors):
    pass


@pytest.mark.parametrize(
    ("place", "failure", "culprit"),
    [
        ("synchronize", "kill", 1),
        ("item", "assert", 1),
        ("connecting", "kill", 1),
        pytest.param("connecting", "assert", 0, marks=pytest.mark.slow),
        ("first_transfer", "assert", 1),
        pytest.param("batch", "kill", 1, marks=pytest.mark.slow),
        ("replayed_batch", "kill", 1),
    ],
)
def test_the_survivor_gets_fault(run, place, failure, culprit):
    assert_survivors_get_fault(run, PLACES[place], failure, culprit)


@pytest.mark.core
def test_a_cancelled_split_does_not_abort_the_survivor(run):
    job = run(
        """
        init(device_id=torch.device("cuda:0"))
        let_others_block()
        if rank == 1:
            die()
        with handler():
            dist.new_group()
        # Nothing shows that torch's watchdog has looked. It does so at least once a second.
        time.sleep(2)
        dist.destroy_process_group()
        note("destroyed")
        """
    )
    job.assert_fault("died", [1])
    assert "Aborting process" not in job.stderr
    assert (job.noted("destroyed"), job.statuses) == ([0], [1, -9])
