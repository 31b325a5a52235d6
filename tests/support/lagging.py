"""A State whose copy to the host is slower than its steps. It needs no kernel of torch's."""

import ctypes
import itertools
from pathlib import Path

from kit import *  # noqa: F403
from kit import DDP, dist, init, note, os, rank, rankwatch, size, torch
from rankwatch import _native
from rankwatch._state.memory.layout import DIGESTS_AT

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
cuda = ctypes.CDLL("libcuda.so.1")
IS_FAKE = "KIT_FAKE_GPU" in os.environ
#: Numbers in each tensor. Those of this type are checked with no kernel.
COUNT, DTYPE = 1 << (20 if IS_FAKE else 26), torch.complex64
TAIL = 1 << 10


def numbers(value, count=TAIL):
    return torch.full([count], value, dtype=DTYPE)


def ends(tensor):
    tensor = tensor.detach()
    return {*tensor[:TAIL].cpu().real.tolist(), *tensor[-TAIL:].cpu().real.tolist()}


def fill(tensor, value):
    tensor.data[:TAIL].copy_(numbers(value))
    tensor.data[-TAIL:].copy_(numbers(value))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        empty = (torch.empty(COUNT, dtype=DTYPE, device="cuda") for _ in range(2))
        self.weight, self.base = map(torch.nn.Parameter, empty)
        for tensor in (self.weight, self.base):
            tensor.data.copy_(numbers(0, COUNT)) if IS_FAKE else tensor.data.zero_()
        self.base.requires_grad_(False)


def begin():
    """The weight is the step, and so is a tensor of each rank's own. The frozen base is 7."""
    init(connect=False)
    if IS_FAKE:
        cuda.fake_slow_the_bus(20)
    model = Model()
    fill(model.base, 0 if attempt else 7)
    own = torch.empty(3 * COUNT * (not IS_FAKE) + TAIL, dtype=DTYPE, device="cuda")
    fill(own, rank)
    state = rankwatch.State(model=DDP(model, init_sync=False), own=own, step=0)
    is_whole = (ends(model.weight), ends(own)) == ({state.step}, {state.step + rank})
    is_whole &= not state.step or ends(model.base) == {7}
    slots = len(_native.gpu_slot_sizes())
    note("resumed", step=state.step, attempt=attempt, is_whole=is_whole, gpu_slots=slots)
    return state


def step(state, value=None):
    state.step += 1
    fill(state.model.module.weight, value or state.step)
    fill(state.own, state.step + rank)
    if size > 1:
        dist.all_reduce(torch.empty(4, device="cuda"))
    state.commit()


def train_until_lagging(state):
    """Returns at the same step on all ranks, some steps later."""
    for _ in itertools.takewhile(lambda _: not _native.host_lags(), range(40)):
        step(state)
    for _ in range(6):
        step(state)
    assert _native.gpu_slot_sizes()


def note_once_it_counts(state):
    while _native.await_count(1) == "pending":
        pass
    note("counted", step=state.step, attempt=attempt)
    dist.barrier()


def damage_gpu_slots():
    """As a wild write would. A real GPU does not show where they are, so the digests will do."""
    if not IS_FAKE:
        for descriptor in filter(None, map(_native.gpu_slot_descriptor, range(16))):
            os.pwrite(descriptor, b"?" * 8, DIGESTS_AT)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:fake-gpu" in line:
            ctypes.memset(int(line.split("-")[0], 16) + 100, 1, 1)


def take_the_room_of_gpu_slots():
    if IS_FAKE:
        cuda.fake_leave_free(ctypes.c_size_t(0))
    size = torch.cuda.mem_get_info()[0] + sum(_native.gpu_slot_sizes()) * 3 // 4
    return torch.empty(size, dtype=torch.uint8, device="cuda")
