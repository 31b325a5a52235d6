"""Nor do device asserts, or faults during a copy that overlaps the next step."""

import pytest
from support.proof import prove, soak

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_planned_faults(start, how, ranks):
    prove(start, how, ranks, "nccl")


def test_faults_at_random_moments(start):
    soak(start, "ddp", 2, 12, backend="nccl")
