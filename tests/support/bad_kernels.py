"""Kernels that kill a CUDA context. The line that launches one is marked with part of its name."""

import types

import triton
import triton.language as tl
from kit import DDP, init, note, os, rank, rankwatch, torch
from torch.nn import functional

FAR = 1 << 40


def table():
    return torch.ones(8, 64, device="cuda", requires_grad=True)


def indices(value=0, *shape):
    return torch.full(shape or [4], value, device="cuda")


def wild(rows=2, stride=FAR):
    """All rows but the first lie outside the GPU's memory."""
    base = torch.zeros(64, device="cuda")
    array = {"shape": (rows, 64), "strides": (stride, 4), "typestr": "<f4", "version": 2}
    array["data"] = (base.data_ptr(), False)
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=array, base=base))


def embedding():
    functional.embedding(indices(99), table())  # embedding: index|gather


def label():
    functional.cross_entropy(table(), indices(99, 8))  # label: nll_loss


def scatter():
    table().scatter_add(0, indices(99, 1, 64), table())  # scatter: scatter


def assignment():
    table().detach()[indices(99)] = 1  # assignment: index


def probability():
    functional.binary_cross_entropy(table() * 3, table().detach())  # probability: elementwise


def sampling():
    torch.multinomial(-table().detach(), 1)  # sampling: assert


def wild_add():
    wild().add_(1)  # wild_add: elementwise


def wild_product():
    rows, target = torch.ones(512, 8, device="cuda"), wild(512, 1 << 30)
    torch.mm(rows, table().detach(), out=target)  # wild_product: gemm|splitK


def side_stream():
    target = wild()
    with torch.cuda.stream(torch.cuda.Stream()):
        target.fill_(1)  # side_stream: elementwise


def graph():
    target, index = table().detach(), indices()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        target.index_fill_(0, index, 1)
    index += 99
    captured.replay()  # graph: a CUDA graph


def spoil_backward(function, index, by=99):
    loss = function(table(), index).sum()
    index.data += by
    return loss


def gather_backward():
    loss = spoil_backward(lambda rows, index: rows.gather(0, index), indices(0, 1, 64))
    loss.backward()  # gather_backward: of GatherBackward0


def select_backward():
    loss = spoil_backward(lambda rows, index: rows.index_select(0, index), indices())
    loss.backward()  # select_backward: of IndexSelectBackward0


def label_backward():
    loss = spoil_backward(functional.cross_entropy, indices(0, 8))
    loss.backward()  # label_backward: nll_loss_backward


class Scribble(torch.autograd.Function):
    @staticmethod
    def forward(_, rows):
        return rows + 1

    @staticmethod
    def backward(_, gradient):
        wild().mul_(2)  # wild_backward: of ScribbleBackward
        return gradient


def wild_backward():
    Scribble.apply(table()).sum().backward()


@triton.jit(debug=True)
def checked_store(target, offset):
    tl.device_assert(offset < 8, "too far")
    tl.store(target + offset, 1.0)


@triton.jit
def store(target, offset):
    tl.store(target + offset, 1.0)


def triton_assert():
    checked_store[1,](table(), 99)  # triton_assert: checked_store


def triton_wild():
    store[1,](table(), FAR)  # triton_wild: kernel store


def triton_backward():
    def hook(gradient):
        store[1,](gradient, FAR)  # triton_backward: kernel store

    (rows := table() * 2).register_hook(hook)
    rows.square().sum().backward()


def compiled_assert():
    torch.compile(functional.embedding)(indices(99), table())  # compiled_assert: triton_


def compiled_wild():
    torch.compile(torch.Tensor.mul_)(wild(), 2)  # compiled_wild: triton_


def compiled_backward():
    index = indices(0, 1, 64)
    loss = spoil_backward(torch.compile(lambda rows, index: rows.gather(0, index).sin()), index)
    loss.backward()  # compiled_backward: triton_.* of CompiledFunctionBackward


def train(*faults):
    """Rank 1 meets each fault in a step of its own, and again in the replay, while DDP reduces."""
    init()
    model = DDP(torch.nn.Linear(64, 64).cuda())
    state = rankwatch.State(model=model, step=0)
    due = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) // 2
    while state.step < len(faults) + 3:
        model(table()).sum().backward()
        if rank == 1 and due < len(faults) and state.step == due + 2:
            faults[due]()
        model(table()).sum().backward()
        model.zero_grad()
        torch.cuda.synchronize()
        state.step += 1
        state.commit()
    note("done")
