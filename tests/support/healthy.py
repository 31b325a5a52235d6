"""Programs that look wrong and are not. `main` runs them all in one job."""

from kit import (
    DDP,
    backend,
    device,
    dist,
    folder,
    init,
    note,
    ones,
    os,
    pass_round,
    rank,
    size,
    sync,
    sys,
    threading,
    time,
    timedelta,
    torch,
)
from rankwatch._native import is_watched


def dawdle(who=1):
    """Long enough for the keepers to look into the wait."""
    time.sleep(0.8 if rank == who else 0)


def join_with_uneven_inputs():
    model = DDP(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device))
    with model.join():
        for _ in range(2 + 2 * rank):
            model(torch.rand(3, 4).to(device)).sum().backward()
    return model.module[0].weight.grad


def no_sync():
    model = DDP(torch.nn.Linear(4, 4).to(device))
    with model.no_sync():
        for _ in range(rank + 1):
            model(torch.rand(4).to(device)).sum().backward()
    model(ones()).sum().backward()
    return model.module.weight.grad


def uneven_all_to_all():
    received = ones(sum(range(size)))
    dawdle()
    dist.all_to_all_single(received, ones(rank * size) * rank, list(range(size)), [rank] * size)
    return received


def batched_transfers():
    received = ones()
    dawdle()
    pass_round(ones() * rank, received)
    return received


def many_calls_in_flight():
    tensors = [ones() for _ in range(300)]
    dawdle()
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    return sum(tensors)


def asynchronous_calls_in_opposite_order():
    groups, x, y = [dist.new_group(), dist.new_group()], ones(), ones()
    for group in groups:
        dist.barrier(group)
    first = dist.all_reduce(x, group=groups[rank % 2], async_op=True)
    dawdle(rank)
    dist.all_reduce(y, group=groups[1 - rank % 2], async_op=True).wait()
    first.wait()
    return x + y


def async_save_beside_training():
    import torch.distributed.checkpoint as dcp

    x = ones()
    saved = dcp.async_save(
        {"x": x}, checkpoint_id=folder / "saved", process_group=dist.new_group(backend="gloo")
    )
    for _ in range(20):
        dist.all_reduce(x, dist.ReduceOp.MAX)
    saved.result()
    return x


def a_timeout_raised_in_mid_run():
    dist.barrier()
    group, x = dist.new_group(timeout=timedelta(seconds=3)), ones()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60), group)
    dist.barrier(group)
    # Stock torch 2.8 keeps a Gloo group's first timeout, so only the watched job is late.
    time.sleep(4 if rank == 1 and is_watched() else 0)
    dist.all_reduce(x, group=group)
    return x


def receive_from_any_source():
    if rank:
        dawdle()
        dist.send(ones() * rank, 0)
        dist.recv(ones(), 0)
        return dist.send(ones(8), 0)
    sources = sorted(dist.recv(ones()) for _ in range(1, size))
    for other in sources:
        dist.send(ones(), other)
        dist.recv(ones(8), other)
    return torch.tensor(sources)


def tags_in_another_order():
    if rank == 0:
        for work in [dist.isend(ones(tag), 1, tag=tag) for tag in (1, 2, 1000)]:
            work.wait()
    elif rank == 1:
        for tag in (1000, 2, 1):
            dist.recv(ones(tag), 0, tag=tag)


def a_second_thread_makes_the_missing_call():
    if rank < 2:
        sender = threading.Timer(1.5, dist.send, [ones(), 1 - rank])
        sender.start()
        dist.recv(ones(), 1 - rank)
        sender.join()


def disjoint_subgroups():
    groups, x = [dist.new_group([0]), dist.new_group([1, 2])], ones(7 if rank else 2)
    for _ in range(3 if rank else 1):
        dist.all_reduce(x, group=groups[rank > 0])
    dist.destroy_process_group(groups[rank > 0])
    return x


def every_collective():
    parts, whole, x = [ones() for _ in range(size)], ones(4 * size), ones() * rank
    dist.all_gather(parts, x)
    dist.all_gather_into_tensor(whole, x)
    dist.reduce_scatter_tensor(x, whole)
    dist.gather(x, parts if rank == 1 else None, 1)
    dist.scatter(x, parts if rank == 2 else None, 2)
    dist.reduce(x.clone(), 2)
    dist.broadcast(x, 1)
    return x


def object_collectives():
    gathered, sent = [None] * size, ["x" * 100 * rank]
    dist.all_gather_object(gathered, "y" * 50 * rank)
    dist.broadcast_object_list(sent, 2)
    dist.gather_object(sent, [None] * size if rank == 0 else None)
    return torch.tensor([len(text) for text in gathered + sent])


def a_refused_argument_on_one_rank():
    if rank == 1:
        try:
            dist.broadcast(ones(), group_src=size)
        except (RuntimeError, ValueError):
            dawdle()
        else:
            raise AssertionError("torch has accepted a root that does not exist")
    dist.all_reduce(x := ones())
    return x


def a_pipeline_schedule():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    layer = torch.nn.Linear(4, 4).to(device)
    stage = PipelineStage(layer, rank, size, torch.device(device))
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    batch = torch.rand(8, 4).to(device)
    for _ in range(2):
        dawdle()
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)
    return layer.weight.grad


def a_held_gil_a_forked_child_and_a_failing_thread():
    import ctypes

    if rank == 1:
        ctypes.PyDLL(None).sleep(2)
        if (child := os.fork()) == 0:
            os._exit(3)
        os.waitpid(child, 0)
        threading.Thread(target=lambda: 1 / 0).start()
    dist.barrier()


def a_second_default_group():
    dist.barrier()
    sync()
    dist.destroy_process_group()
    # Stock PyTorch meets its own stale keys unless the store is new.
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    dist.all_reduce(x := ones())
    return x


GLOO_ONLY = [receive_from_any_source, tags_in_another_order, a_second_thread_makes_the_missing_call]
PROGRAMS = [
    join_with_uneven_inputs,
    no_sync,
    uneven_all_to_all,
    batched_transfers,
    many_calls_in_flight,
    asynchronous_calls_in_opposite_order,
    async_save_beside_training,
    a_timeout_raised_in_mid_run,
    disjoint_subgroups,
    every_collective,
    object_collectives,
    a_refused_argument_on_one_rank,
    a_pipeline_schedule,
    *(GLOO_ONLY if backend == "gloo" else []),
    a_held_gil_a_forked_child_and_a_failing_thread,
    a_second_default_group,
]


def main():
    init()
    for program in PROGRAMS:
        torch.manual_seed(rank)
        result = program()
        note("result", name=program.__name__, value=None if result is None else result.tolist())
    # One rank works on alone, after the others have gone.
    if rank == 0:
        time.sleep(2)
    dist.destroy_process_group()
    sys.exit(0)
