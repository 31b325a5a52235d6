"""A State does not cost a job the GPU memory that it needs. These tests fill the GPU."""

import concurrent.futures

import pytest
import torch
from support.non_finite import Checked
from support.slots import on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.fills_gpu]

GIB = 1 << 30


def free():
    return torch.cuda.mem_get_info()[0]


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def take_in_a_thread(size):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(take, size).result()


def take_in_a_graph(size):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        taken = take(size).fill_(7)
    graph.replay()
    assert taken[-1] == 7
    return taken


@pytest.mark.parametrize(
    ("allocator", "take"),
    [
        ("expandable_segments:False", take),
        ("expandable_segments:False", take_in_a_thread),
        ("expandable_segments:False", take_in_a_graph),
        ("expandable_segments:True", take),
    ],
)
def test_the_buffer_gives_way_and_its_commit_stays_whole(allocator, take):
    def main(_):
        torch.cuda.memory._set_allocator_settings(allocator)
        weight = torch.zeros(GIB // 2, device="cuda", requires_grad=True)
        slots = Checked({"weight": weight})
        weight.data.add_(0)
        slots.refusal()
        room = free()
        assert slots.refusal() is None
        assert free() < room - GIB

        torch.cuda._sleep(10**9)
        weight.data.add_(1)
        slots.commit(slots.values)
        weight.data.add_(1)
        taken = take(room - GIB).fill_(255)
        assert torch.cuda.memory_stats()["num_ooms"] == 0
        del taken
        torch.cuda.empty_cache()
        assert slots.restore({"weight": None})["weight"].aminmax() == (1, 1)

        torch.cuda.empty_cache()
        room = free()
        assert slots.refusal() is None
        slots.assert_refuses("weight", weight[-1:])
        assert free() > room - GIB
        for _ in range(16):
            slots.commit(slots.values)
        assert free() < room - GIB
        assert slots.restore({"weight": None})["weight"].aminmax() == (2, 2)

    on_ranks(1, main)


JOB = """
    import ctypes

    init()
    weight = torch.nn.Parameter(ones(1 << 29))
    room = torch.cuda.mem_get_info()[0]
    state = rankwatch.State(weight=weight, step=0)
    note("resumed", step=state.step)
    while state.step < 4:
        state.step += 1
        state.commit()
    state.commit()
"""


def test_the_buffer_gives_way_in_cudas_own_pool(run):
    body = JOB + '    torch.empty(room - (1 << 30), dtype=torch.uint8, device="cuda").zero_()'
    job = run(body, ranks=1, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    job.assert_healthy()


def test_a_job_whose_library_runs_out_restarts_without_the_buffer(run):
    body = """
    state.commit()
    address, size = ctypes.c_size_t(), ctypes.c_size_t(room - (1 << 30))
    if ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), size):
        raise RuntimeError("CUDA error: out of memory")
    note("fits")
    """
    job = run(JOB + body, "--restarts=1", ranks=1, launcher="run")
    assert job.statuses == [0]
    assert [note["step"] for note in job.notes("resumed")] == [0, 4]
    assert job.noted("fits") == [0]
