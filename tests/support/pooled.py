"""A DDP model with a frozen base, large enough for the host's pool."""

import hashlib
import types

from kit import *  # noqa: F403
from kit import DDP, device, die, folder, note, os, rank, rankwatch, time, torch
from torch import nn

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


class Model(nn.Module):
    def __init__(self, frozen_mb, trained_mb):
        super().__init__()
        count = frozen_mb * 10**6 // 16
        parts = [torch.arange(n, count + n, dtype=torch.float, device=device) for n in range(4)]
        self.base = nn.ParameterList(parts).requires_grad_(False)
        self.adapter = nn.Parameter(torch.ones(trained_mb * 10**6 // 4, device=device))

    def forward(self, x):
        return self.adapter[::1001].square().sum() * x * sum(part[-1].cos() for part in self.base)


def merge(state):
    if state.step == 4:
        state.model.module.base[1].data += 1


def average(state):
    state.model.module.base[3].data.lerp_(state.model.module.adapter.detach().mean(), 0.1)


def own(state):
    """Each rank has frozen weights of its own from the first commit on."""
    state.model.module.base[2].data[-1] = rank


def flip(state):
    if (attempt, state.step, rank) == (0, 3, 1):
        state.model.module.adapter.data[77] += 1


def train(sizes, steps, keep, each_step):
    model = DDP(Model(*sizes))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    optimizer.param_groups[0]["params"] = [model.module.adapter]
    state = keep(model=model, optimizer=optimizer, step=0)
    note("resumed" if keep is rankwatch.State else "compares", step=state.step)
    while state.step < steps:
        model(rank + state.step).backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(state)
        state.step += 1
        state.commit()
    tensors = [*model.parameters(), optimizer.state[model.module.adapter]["momentum_buffer"]]
    return [hashlib.sha1(one.detach().cpu().numpy()).digest() for one in tensors], state


def compare(frozen_mb, trained_mb, steps, change=lambda _: None, kill_at=None, pauses=False):
    def disturb(state):
        change(state)
        if (state.step, rank) == (kill_at, 1) and not (folder / "killed").exists():
            (folder / "killed").touch()
            die()

    def unwatched(**values):
        return types.SimpleNamespace(**values, commit=lambda: None)

    found, _state = train((frozen_mb, trained_mb), steps, rankwatch.State, disturb)
    if pauses:
        note("paused")
        while not (folder / "go on").exists():
            time.sleep(0.02)
    harmless = change if change.__name__ in ("merge", "average", "own") else lambda _: None
    note("done", is_exact=found == train((frozen_mb, trained_mb), steps, unwatched, harmless)[0])
