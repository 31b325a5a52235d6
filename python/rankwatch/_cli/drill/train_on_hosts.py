"""Trains with DDP until a host is lost, goes on, and then compares with an undisturbed run."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankwatch

FOLDER, HOST = Path(sys.argv[1]), sys.argv[2]
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_RESTARTED = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
STEPS_BEFORE, STEPS_AFTER = 10, 20


def say(text: str) -> None:
    os.write(1, f"rank {RANK} on {HOST}: {text}\n".encode())


def build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.001)


def loss_of(model: torch.nn.Module, generator: torch.Generator) -> torch.Tensor:
    inputs = torch.randn(64, 32, generator=generator)
    return torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))


def undisturbed(steps: int) -> torch.nn.Module:
    """With two ranks, the order in which gradients are added makes no difference."""
    model, optimizer = build()
    generators = [torch.Generator().manual_seed(rank) for rank in range(WORLD_SIZE)]
    for _ in range(steps):
        optimizer.zero_grad()
        for generator in generators:
            (loss_of(model, generator) / WORLD_SIZE).backward()
        optimizer.step()
    return model


def train() -> None:
    model, optimizer = build()
    wrapped, generator = DistributedDataParallel(model), torch.Generator().manual_seed(RANK)
    state = rankwatch.State(model=model, optimizer=optimizer, generator=generator, step=0)
    first = state.step
    say(f"{'resumes' if IS_RESTARTED else 'starts'} at step {first}")
    for step in range(first, first + STEPS_AFTER) if IS_RESTARTED else itertools.count():
        optimizer.zero_grad()
        loss_of(wrapped, generator).backward()
        optimizer.step()
        state.step = step + 1
        state.commit()
        if step == STEPS_BEFORE and not IS_RESTARTED:
            (FOLDER / HOST).write_text(str(os.getppid()))
            (FOLDER / HOST).rename(FOLDER / f"keeper-{HOST}")
        time.sleep(0.05)
    pairs = zip(model.parameters(), undisturbed(state.step).parameters(), strict=True)
    if first > 0 and all(torch.equal(*pair) for pair in pairs):
        (FOLDER / f"right-{HOST}").touch()


def main() -> None:
    dist.init_process_group("gloo")
    try:
        train()
    except rankwatch.Fault as fault:
        say(f"caught Fault({fault})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
