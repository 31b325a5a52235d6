"""A small training run in which every part of the state shows in the final weights."""

import hashlib
import random

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Net(nn.Module):
    """Its layers run in another order than they are made in, and do not shard evenly."""

    def __init__(self, width=37):
        super().__init__()
        self.last = nn.Linear(width, 1)
        self.first = nn.Linear(8, width)
        self.norm = nn.BatchNorm1d(width)
        self.middle = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        x = self.norm(self.first(x))
        for layer in self.middle:
            x = x + nn.functional.dropout(layer(x).tanh(), 0.2)
        return self.last(x)


def spread(model, how, device="cpu", **options):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004, **options)
    if how in ("fsdp", "hsdp"):
        size = dist.get_world_size()
        shape, names = ((size,), None) if how == "fsdp" else ((2, size // 2), ("copies", "shards"))
        mesh = init_device_mesh(device, shape, mesh_dim_names=names)
        for part in [*model.middle, model]:
            fully_shard(part, mesh=mesh, **options)
    return model


def make(how=None, device="cpu", width=37, **options):
    """The keywords of a State, as a script makes them at its start."""
    torch.manual_seed(0)
    model = spread(Net(width).to(device), how, device, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
    scaler = torch.amp.GradScaler(device, init_scale=4.0, growth_interval=30, growth_factor=1.1)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    return dict(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, step=0)  # noqa: C408


def learn(values, x=None, midway=lambda: None):
    """One step. `midway` is called between the forward and the backward pass."""
    model, optimizer, scaler = values["model"], values["optimizer"], values["scaler"]
    x = torch.randn(4, 8) if x is None else x
    x = (x + random.random() + numpy.random.rand()).to(next(model.parameters()).device)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    midway()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    values["scheduler"].step()


def train(values, steps):
    for _ in range(steps):
        learn(values)
        values["step"] += 1
    return values


def make_loader(workers):
    # A machine that runs only the GPU tests need not have it.
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = torch.randn(16, 8)
    return {"loader": StatefulDataLoader(rows, 4, shuffle=True, num_workers=workers)}


def run(state, last_step, commit, midway):
    """Goes through the loader again and again."""
    values = {name: getattr(state, name) for name in ("model", "optimizer", "scheduler", "scaler")}
    while state.step < last_step:
        for x in state.loader:
            learn(values, x, midway)
            state.step += 1
            commit()
            if state.step == last_step:
                return


def fingerprint(model):
    """Of this rank's weights and buffers, bit for bit."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(getattr(tensor, "_local_tensor", tensor).cpu().numpy().tobytes())
    return digest.hexdigest()
