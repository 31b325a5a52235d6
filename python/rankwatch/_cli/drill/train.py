"""Trains a small classifier with DDP, while rank 1 fails in the way that it is told to."""

import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankwatch

FAULT, BACKEND, FOLDER = sys.argv[1:]
FAULTY_STEP, LAST_STEP = 60, 100
IS_RESTARTED = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
RANK = int(os.environ["RANK"])
DEVICE = f"cuda:{os.environ['LOCAL_RANK']}" if BACKEND == "nccl" else "cpu"


def say(text: str) -> None:
    os.write(1, f"rank {RANK}: {text}\n".encode())


def open_sockets() -> set[int]:
    descriptors = Path("/proc/self/fd").iterdir()
    return {int(descriptor.name) for descriptor in descriptors if descriptor.is_socket()}


def fail_together() -> None:
    """The faults that need a call from every rank."""
    if FAULT == "mismatch":
        dtype = torch.int32 if RANK == 1 else torch.float32
        dist.all_reduce(torch.ones(8, dtype=dtype, device=DEVICE))
    elif FAULT == "deadlock":
        groups = [dist.new_group(), dist.new_group()]
        for group in reversed(groups) if RANK == 1 else groups:
            dist.all_reduce(torch.ones(8, device=DEVICE), group=group)
    elif FAULT == "comm_error":
        before = open_sockets()
        group = dist.new_group(backend="gloo")
        # A link that breaks while a rank still connects would be that rank's own exception.
        dist.barrier(group)
        for descriptor in open_sockets() - before if RANK == 1 else ():
            with socket.socket(fileno=os.dup(descriptor)) as link, contextlib.suppress(OSError):
                if not link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    link.shutdown(socket.SHUT_RDWR)
        dist.all_reduce(torch.ones(8), group=group)


def fail_alone(labels: torch.Tensor) -> None:
    if FAULT == "cuda_error":
        labels[labels + len(labels)].sum().item()
    elif FAULT == "exception":
        raise ValueError("this batch is corrupt")
    elif FAULT == "declared":
        rankwatch.notify("the loss is not a number")
    elif FAULT == "died":
        os.kill(os.getpid(), signal.SIGKILL)
    elif FAULT == "left":
        sys.exit()
    elif FAULT == "unresponsive":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif FAULT == "unreachable":
        # torchrun gives each rank a process group of its own. A child ends the silence later.
        rank_group = os.getpgrp()
        if os.fork() == 0:
            os.setsid()
            time.sleep(8)
            os.killpg(rank_group, signal.SIGKILL)
            os._exit(0)
        os.killpg(rank_group, signal.SIGSTOP)
    elif FAULT == "timeout":
        time.sleep(3600)


def train() -> None:
    torch.manual_seed(0)
    teacher = torch.randn(32, 10, device=DEVICE)
    layers = [torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(RANK)
    state = rankwatch.State(model=model, optimizer=optimizer, step=0)
    if IS_RESTARTED:
        say(f"resumes at step {state.step}")
    for step in range(state.step, LAST_STEP + 1 if IS_RESTARTED else 100_000):
        inputs = torch.randn(64, 32, device=DEVICE)
        labels = (inputs @ teacher).argmax(dim=1)
        if step == FAULTY_STEP and not IS_RESTARTED:
            fail_together()
            if RANK == 1:
                fail_alone(labels)
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if RANK == 0 and step % 20 == 0 and (step < FAULTY_STEP or IS_RESTARTED):
            say(f"step {step}, loss {loss.item():.3f}")
        state.step = step + 1
        state.commit()
    dist.destroy_process_group()
    (Path(FOLDER) / f"finished-{RANK}").touch()


def main() -> None:
    if BACKEND == "nccl":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND)
    try:
        train()
    except rankwatch.Fault as fault:
        say(f"caught Fault({fault}), and cleans up")
        dist.destroy_process_group()
        (Path(FOLDER) / f"cleaned-up-{RANK}").write_text(str(fault.report))


if __name__ == "__main__":
    main()
