import functools

import pytest


@pytest.fixture
def start(start):
    """Jobs here use real NCCL, with all ranks on one GPU."""
    return functools.partial(start, backend="nccl")
