"""The ways to spread a model over four ranks. Each program sets up, and returns its step."""

import copy

import kit
import torch.distributed._functional_collectives as functional
from kit import (
    DDP,
    captured,
    device,
    die,
    dist,
    folder,
    handler,
    init,
    let_others_block,
    note,
    ones,
    rank,
    rankwatch,
    size,
    sync,
    torch,
)
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# On a CPU, Inductor spends most of a minute in the C++ compiler.
COMPILER = "inductor" if device == "cuda" else "aot_eager"


def block(tensor_mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.Tanh()).to(device)
    if tensor_mesh:
        parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def batch(seed):
    return torch.rand(8, 8, generator=torch.Generator().manual_seed(seed)).to(device)


def weights(model):
    parts = (getattr(parameter, "to_local", parameter.detach)() for parameter in model.parameters())
    return torch.cat([part.flatten() for part in parts])


def training(model, data):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        optimizer.zero_grad()
        model(data).square().sum().backward()
        optimizer.step()
        return weights(model)

    return step


def fsdp2(**options):
    model, mesh = block(), init_device_mesh(device, (size,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, **options)
    return training(model, batch(rank))


def fsdp2_over_tensor_parallel():
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(block(mesh["tp"]), mesh=mesh["dp"])
    return training(model, batch(mesh["dp"].get_local_rank()))


def pipeline_over_tensor_parallel():
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "tp"))
    model, index, data = block(mesh["tp"]), mesh["pp"].get_local_rank(), batch(0)
    stage = PipelineStage(model, index, 2, torch.device(device), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)

    def step():
        optimizer.zero_grad()
        schedule.step(data) if index == 0 else schedule.step(target=data)
        optimizer.step()
        return weights(model)

    return step


def functional_collectives():
    world, x = dist.group.WORLD, batch(rank)

    def step():
        gathered = functional.all_gather_tensor(x, 0, world)
        results = [
            functional.reduce_scatter_tensor(gathered, "sum", 0, world),
            functional.all_to_all_single(x, None, None, world),
            functional.broadcast(x, 2, world),
            *functional.all_reduce_coalesced([x, x * 2], "max", world),
        ]
        return sum(results) + 0

    return step


def compiled_collectives(**options):
    x = ones() * rank

    @torch.compile(backend=COMPILER, fullgraph=True, **options)
    def reduced(x):
        dist.all_reduce(x := x * 2)
        return functional.all_reduce(x + rank, "max", dist.group.WORLD) + 1

    return lambda: reduced(x).clone()


def compiled_with_graph_breaks():
    """Dynamo meets functions here that rankwatch has wrapped."""
    model, data = DDP(block()), batch(rank)

    @torch.compile(backend=COMPILER)
    def step():
        loss = model(data).square().sum()
        loss.backward()
        torch.save(loss.detach(), folder / f"loss{rank}")
        dist.all_reduce(total := loss.detach() * 2, async_op=True).wait()
        return total + model.module[0].weight.grad

    return step


def replayed_by_inductor():
    return compiled_collectives(mode="reduce-overhead")


def a_captured_training_step():
    model, data = block(), batch(rank)
    pair, _ = dist.new_subgroups(2)

    def step(model):
        gradients = torch.autograd.grad(model(data).square().sum(), [*model.parameters()])
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            dist.all_reduce(gradient, group=pair)
            dist.all_reduce(gradient)
            parameter.data -= 0.01 * gradient

    step(copy.deepcopy(model))
    graph = captured(lambda: step(model))
    return lambda: graph.replay() or weights(model)


def fsdp2_with_both_devices():
    step = fsdp2(offload_policy=CPUOffloadPolicy())

    def with_a_sum_on_the_cpu():
        dist.all_reduce(total := step().cpu().sum())
        return total

    return with_a_sum_on_the_cpu


PROGRAMS = [
    fsdp2,
    fsdp2_over_tensor_parallel,
    pipeline_over_tensor_parallel,
    functional_collectives,
    compiled_collectives,
    compiled_with_graph_breaks,
    *([replayed_by_inductor, a_captured_training_step] if device == "cuda" else []),
]


def mix_backends():
    kit.backend = "cpu:gloo,cuda:nccl"
    PROGRAMS[:] = [fsdp2_with_both_devices, pipeline_over_tensor_parallel, a_captured_training_step]


def warmed_up(program):
    """Inductor replays a graph from the third step on."""
    step = program()
    results = [step().tolist() for _ in range(4)]
    sync()
    return step, results


def end():
    # NCCL does not let go of a communicator that a graph still uses.
    torch.compiler.reset()
    dist.destroy_process_group()


def dynamos_counts():
    return {
        "frames": counters["frames"]["total"],
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": sum(counters["graph_break"].values()),
    }


def run_healthy():
    init()
    for program in PROGRAMS:
        counters.clear()
        note("result", name=program.__name__, value=warmed_up(program)[1])
        note("compiled", name=program.__name__, counts=dynamos_counts())
    codes = filter(None, (code() for code in torch._dynamo.convert_frame.input_codes.seen))
    note("frames", names=[f"{code.co_filename}: {code.co_name}" for code in codes])
    end()


def fail_in(program, failure):
    init()
    step, _ = warmed_up(program)
    dist.barrier()
    note(f"ready for {program.__name__}")
    kit.wait_for(f"ready for {program.__name__}", range(size))
    let_others_block()
    with handler():
        if rank == 1:
            failure()
        while True:
            step().tolist()
    del step
    end()


def run_with_a_fault_in_each():
    # Each program starts from new tensors.
    rankwatch.on_fault(lambda fault: fault.allow_saving())
    for program in PROGRAMS:
        fail_in(program, lambda name=program.__name__: rankwatch.notify(name))


def run_until_a_rank_dies():
    fail_in(pipeline_over_tensor_parallel, die)
