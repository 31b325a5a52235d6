"""Small replicated models, whose bits a test flips or leaves alone."""

import contextlib
import copy
import random

from kit import *  # noqa: F403
from kit import DDP, device, dist, note, os, rank, rankwatch, size, torch
from torch import nn

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)).to(device)


def sharded(model, *shape):
    """FSDP2 with one number, and HSDP with two."""
    from torch.distributed.fsdp import fully_shard

    names = ("replicate", "shard")[-len(shape) :]
    mesh = dist.init_device_mesh(device, shape, mesh_dim_names=names)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def step(model, optimizer, scale=1.0):
    model(torch.randn(3, 4).to(device) * scale).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach()


def weights(model):
    return torch.cat([local(one).flatten() for one in model.parameters()]).tolist()


def replicated(model, optimizer):
    named = dict(model.named_parameters("model"))
    for number, parameter in enumerate(model.parameters()):
        named |= {f"optimizer.state.{number}.{k}": v for k, v in optimizer.state[parameter].items()}
    return dict(sorted(named.items()))


def flip(tensor, element=0, bit=0):
    numbers = local(tensor).view(-1).view(torch.int32)
    numbers[element % len(numbers)] ^= torch.tensor(1 << bit).to(torch.int32)


def train(make, steps, keep, spoil=None):
    """`spoil` comes between each step and its commit."""
    model = make()
    optimizer = adam(model)
    torch.manual_seed(rank)
    state = keep(model=model, optimizer=optimizer, step=0)
    while state.step < steps:
        step(model, optimizer)
        if spoil:
            spoil(state)
        state.step += 1
        state.commit()
    return weights(model)


class Unwatched:
    def __init__(self, **values):
        vars(self).update(values, commit=lambda: None)


def compare(make, steps, spoil):
    found = train(make, steps, rankwatch.State, spoil)
    note("done", is_exact=found == train(make, steps, Unwatched), attempt=attempt)


def flip_at_random(state):
    """One bit of one rank in each step after the first, and not in that step's replay."""
    if state.step == attempt + 1:
        chance = random.Random(attempt)
        name, tensor = chance.choice(list(replicated(state.model, state.optimizer).items()))
        if rank == chance.randrange(size):
            flip(tensor, chance.randrange(1000), chance.randrange(32))
            note("flipped", tensor=name, commit=state.step, is_finite=bool(tensor.isfinite().all()))


def healthy(commits, only=None):
    """Each commit has all these models, or `only` one, and follows a step of one."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Own(torch.optim.SGD):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.noise = self.state[self.param_groups[0]["params"][0]]["noise"] = torch.zeros(2)

        def step(self):
            self.noise.uniform_()
            super().step()

    partly = network()
    partly[0].bias.requires_grad_(False)
    DDP._set_params_and_buffers_to_ignore_for_model(partly, ["2.weight"])
    pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    models = {
        "plain": DDP(network()),
        "join": DDP(network()),
        "ignored": DDP(partly),
        "pairs": DDP(network(), process_group=pairs[rank // 2]),
        "own": DDP(network(), gradient_as_bucket_view=True),
        "zero": DDP(network()),
        "fsdp": sharded(network(), size),
        "hsdp": sharded(network(), 2, size // 2),
    }
    optimizers = {name: adam(model) for name, model in models.items()}
    optimizers["zero"] = ZeroRedundancyOptimizer(models["zero"].parameters(), torch.optim.Adam)
    optimizers["own"] = Own(models["own"].parameters(), 0.01, momentum=0.9)
    torch.manual_seed(rank)
    average = copy.deepcopy(models["plain"])
    names = [only] if only else list(models)
    # Trained once, for a test to flip at the end.
    idle = DDP(network())
    step(idle, idle_optimizer := adam(idle))
    state = rankwatch.State(
        models={name: models[name] for name in names},
        optimizers={name: optimizers[name] for name in names},
        average=average,
        idle=[idle, idle_optimizer],
    )
    state.commit()
    for number in range(commits):
        name = names[number % len(names)]
        with models[name].join() if name == "join" else contextlib.nullcontext():
            for _ in range(1 + rank % 2 * (name == "join")):
                step(models[name], optimizers[name])
        if rank == 0:
            average.module[0].weight.data.lerp_(models["plain"].module[0].weight.data, 0.1)
        state.commit()
    note("healthy", commits=commits + 1)
    return state
