"""Kills, exceptions and torn commits leave no trace in the weights."""

import pytest
from support.proof import prove, soak


def test_ddp_on_three_ranks(start):
    prove(start, "ddp", 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "ranks", "workers"), [("ddp", 2, 2), ("fsdp", 2, 0), ("fsdp", 3, 1)]
)
def test_the_other_shapes(start, how, ranks, workers):
    prove(start, how, ranks, workers=workers)


@pytest.mark.slow
def test_a_hundred_faults_at_random_moments(start):
    job = soak(start, "ddp", 3, 100, "--state-dir=state", "--save-every=2s")
    assert list((job.folder / "state").glob("save-*"))
    assert job.said("not saved") == []
