"""One job of ``recovery.py``: the same training, kept in the way that each tool offers."""

import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

keeping, backend, folder, ranks = sys.argv[1:]
#: Under torchft each rank is a job of its own.
rank = int(os.environ.get("REPLICA_GROUP_ID") or os.environ["RANK"])
device = "cpu"
if backend == "nccl":
    device = f"cuda:{rank % torch.cuda.device_count()}"
    torch.cuda.set_device(device)
    if torch.cuda.device_count() < int(ranks):
        # What --share-gpu does, here so that the peers get it too.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

torch.manual_seed(0)
layers = [torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())
log = os.open(f"{folder}/steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def train(wrapped: Any, stepper: Any, average: Callable[[], None] = lambda: None) -> None:
    stepper.zero_grad()
    loss = wrapped(torch.randn(32, 64, device=device)).square().mean()
    time.sleep(0.1)  # Stands for a real model's work, whatever the number of cores.
    loss.backward()
    average()
    stepper.step()
    next(model.parameters()).view(-1)[0].item()


def finished(step: int, members: int) -> None:
    os.write(log, f"{time.monotonic()} {rank} {os.getpid()} {step} {members}\n".encode())


def contents() -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved: dict[str, Any]) -> None:
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def with_state() -> None:
    import rankwatch

    dist.init_process_group(backend)
    wrapped = DistributedDataParallel(model)
    state = rankwatch.State(model=model, optimizer=optimizer, step=0)
    while True:
        train(wrapped, optimizer)
        state.step += 1
        finished(state.step, int(ranks))
        state.commit()


def with_checkpoints() -> None:
    dist.init_process_group(backend)
    step, path = 0, Path(folder, "checkpoint")
    if path.exists():
        load(saved := torch.load(path))
        step = saved["step"]
    wrapped = DistributedDataParallel(model)
    while True:
        train(wrapped, optimizer)
        step += 1
        finished(step, int(ranks))
        if rank == 0 and keeping == "checkpoints":
            torch.save({**contents(), "step": step}, path.with_suffix(".new"))
            path.with_suffix(".new").rename(path)


def with_torchft() -> None:
    import torchft

    timeout = timedelta(seconds=float(os.environ.get("BENCH_TIMEOUT", 60)))
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout),
        load_state_dict=load,
        state_dict=contents,
        min_replica_size=1,
        replica_id=f"replica-{rank}",
        timeout=timeout,
        connect_timeout=timeout,
        hostname="localhost",
    )
    stepper = torchft.Optimizer(manager, optimizer)

    def average() -> None:
        # The hook of torchft 0.2.0's own DDP raises when a peer dies, which ends the survivors.
        gradients = [
            parameter.grad for parameter in model.parameters() if parameter.grad is not None
        ]
        bucket = torch.nn.utils.parameters_to_vector(gradients)
        manager.allreduce(bucket).wait()
        torch.nn.utils.vector_to_parameters(bucket, gradients)

    while True:
        before = manager.current_step()
        train(model, stepper, average)
        if manager.current_step() > before:
            finished(manager.current_step(), manager.num_participants())


ways: dict[str, Callable[[], None]] = {"state": with_state, "torchft": with_torchft}
ways.get(keeping, with_checkpoints)()
