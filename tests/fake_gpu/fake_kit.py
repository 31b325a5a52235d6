"""What a job on the fake GPU imports in place of `kit`."""

import ctypes

import kit
import torch
from kit import *  # noqa: F403

gpu = ctypes.CDLL("libcuda.so.1")


def ones(count=4, value=1, dtype=torch.float32):
    """Copied from the CPU, since no kernel would fill it."""
    return torch.full([count], value, dtype=dtype).cuda()


def poison(how="assert"):
    """Kills this rank's CUDA context, and does not wait for that."""
    kit.note("failing")
    {"assert": gpu.fake_fail_assertion, "address": gpu.fake_touch_wild_address}[how]()


kit.ones = ones
