"""States whose numbers go bad, and healthy ones that look so, for any device."""

import dataclasses
import math
import os
import types

import torch
from rankwatch._state.memory import finite, snapshot

from .slots import Slots

FLOATS = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
]


class Checked(Slots):
    """Begins from `values`, as `State()` does."""

    def __init__(self, values, **options):
        super().__init__()
        self.values = values
        self.writer = snapshot.Writer(self.descriptors, "", resumed=values, **options)

    def refusal(self):
        """Commits. None if that sealed its slot, or else the tensor's name if the host knows it."""
        name = ""
        try:
            self.commit(self.values)
        except finite.NonFinite as error:
            name = error.name
        self.writer.finish()
        if self.seal == self.count:
            return None
        assert os.pread(self.latest, 8, 0) == bytes(8)
        return name

    def assert_refuses(self, name, tensor, bad=math.nan):
        """While the last number of `tensor` is bad, and no longer."""
        tensor = getattr(tensor, "_local_tensor", tensor).detach()
        last, good = (-1,) * tensor.dim(), tensor.clone()
        tensor[last] = torch.tensor(bad).to(tensor.dtype)
        assert self.refusal() in ([name, ""] if tensor.is_cuda else [name])
        tensor.copy_(good)
        assert self.refusal() is None


def step(model, optimizer, scale=1.0):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, scale)
    optimizer.step()
    optimizer.zero_grad()


def every_float_type(device):
    for dtype in FLOATS:
        most = torch.finfo(dtype).max
        for start, length in [(0, 1), (1, 2), (3, 70), (1, 700_001)]:
            whole = torch.full((start + length + 1,), math.nan, dtype=torch.float64)
            whole[start:-1] = most
            whole[start:-1:2] = -most
            # Its neighbours in memory are NaN, and change.
            whole = whole.to(dtype).to(device)
            weight = torch.nn.Parameter(whole[start:-1])
            neighbour = whole[-1:].clone()
            whole[-1:] = weight.detach()[:1]
            slots = Checked({"weight": weight})
            whole[-1:] = neighbour
            assert slots.refusal() is None
            slots.assert_refuses("weight", weight)
            slots.assert_refuses("weight", weight[:1])
            if "e4m3" not in str(dtype):
                slots.assert_refuses("weight", weight, math.inf)
                slots.assert_refuses("weight", weight, -math.inf)


@dataclasses.dataclass(slots=True)
class Head:
    weight: torch.Tensor


class Wrapper:
    def __init__(self, model, optimizer):
        self.parts, self.data = {"model": model, "optimizer": optimizer}, [(1, [2])] * 10**6

    def state_dict(self):
        return {key: value.cpu() for key, value in self.parts["model"].state_dict().items()}

    def load_state_dict(self, state):
        self.parts["model"].load_state_dict(state)


def wherever_they_lie(device):
    with torch.device(device):
        model, inner = torch.nn.Linear(3, 2), torch.nn.Conv2d(2, 3, 2)
        inner.to(memory_format=torch.channels_last)
        bare, manual = torch.ones(3, requires_grad=True), torch.ones(2)
        head, gaps = Head(torch.nn.Parameter(torch.ones(2))), torch.ones(4, 6)[:, ::2]
        other = types.SimpleNamespace(gaps=gaps.requires_grad_())
    adam, sgd = torch.optim.Adam(model.parameters()), torch.optim.SGD([manual])
    wrapper = Wrapper(inner, torch.optim.Adam(inner.parameters()))
    values = {"optimizers": [adam, sgd], "nets": {"a": (model,)}, "bare": bare, "manual": manual}
    slots = Checked(values | {"head": head, "other": other, "wrapper": wrapper})
    slots.assert_refuses("nets.a.0.weight", model.weight)
    step(model, adam)
    step(inner, wrapper.parts["optimizer"])
    # The state is new at this commit.
    slots.assert_refuses("optimizers.0.state.1.exp_avg_sq", adam.state[model.bias]["exp_avg_sq"])
    slots.assert_refuses("bare", bare)
    slots.assert_refuses("manual", manual)
    slots.assert_refuses("head.weight", head.weight)
    slots.assert_refuses("other.gaps", gaps)
    slots.assert_refuses("wrapper.parts.model.weight", inner.weight)
    moment = wrapper.parts["optimizer"].state[inner.weight]["exp_avg"]
    slots.assert_refuses("wrapper.parts.optimizer.state.0.exp_avg", moment)
    adam.state[model.bias]["past"] = [torch.ones(2, device=device)]
    slots.values["bare"] = torch.ones(5, device=device, requires_grad=True)
    assert slots.refusal() is None
    slots.assert_refuses("optimizers.0.state.1.past.0", adam.state[model.bias]["past"][0])
    slots.assert_refuses("bare", slots.values["bare"])


class Tracking(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("least", torch.full_like(parameter, math.inf))
        super().step()


def healthy(device):
    with torch.device(device):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        model.register_buffer("mask", torch.zeros(3))
        lazy, frozen = torch.nn.LazyLinear(2), torch.nn.Parameter(torch.zeros(2), False)
    model[0].bias.data[0] = -math.inf
    optimizers = [torch.optim.ASGD(model.parameters()), Tracking(model.parameters())]
    adam, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device)
    values = {"model": model, "optimizers": [adam, *optimizers], "scaler": scaler}
    slots = Checked(values | {"best": math.inf, "frozen": frozen, "lazy": lazy})
    lazy(torch.ones(3, device=device))
    model.mask.fill_(-math.inf)
    frozen.data.fill_(math.inf)
    for _ in range(2):
        for optimizer in (adam, *optimizers):
            step(model, optimizer, 1e15)
        assert slots.refusal() is None

    loss = model(torch.full((2, 3), math.inf, device=device)).sum()
    scaler.scale(loss).backward()
    scaler.step(adam)
    scaler.update()
    slots.values |= {"loss": loss.detach(), "best": torch.tensor(math.nan, device=device)}
    assert scaler.get_scale() < 65536 and not model[1].running_mean.isfinite().any()
    assert slots.refusal() is None

    slots.assert_refuses("model.0.bias", model[0].bias)
    least = optimizers[1].state[model[1].bias]["least"].zero_()
    assert slots.refusal() is None
    slots.assert_refuses("optimizers.2.state.3.least", least)


def trained_after_many_commits(device):
    with torch.device(device):
        model, bare = torch.nn.Linear(3, 2), torch.ones(3)
    model.bias.requires_grad_(False)
    slots = Checked({"model": model, "bare": bare})
    for name, tensor in [("model.bias", model.bias), ("bare", bare)]:
        assert [slots.refusal() for _ in range(4)] == [None] * 4
        tensor.requires_grad_()
        assert slots.refusal() is None
        slots.assert_refuses(name, tensor)
        slots.assert_refuses("model.weight", model.weight)

    # Its gradient is set by hand, and this optimizer makes no state for it.
    late, optimizer = torch.ones(3, device=device), torch.optim.SGD(model.parameters())
    slots = Checked({"model": model, "late": late, "optimizer": optimizer})
    assert [slots.refusal() for _ in range(4)] == [None] * 4
    optimizer.add_param_group({"params": [late]})
    assert slots.refusal() is None
    slots.assert_refuses("late", late)


CASES = [every_float_type, wherever_they_lie, healthy, trained_after_many_commits]

TRAINING = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    init(connect=False)
    torch.manual_seed(0)
    model = DDP(torch.nn.Linear(2, 1, device=device))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    state = rankwatch.State(model=model, optimizer=optimizer, step=0, best=float("inf"))
    note("resumed", step=state.step, attempt=attempt)
    first = model.module.weight.detach().clone() + 0.5 * state.step
    while state.step < 5:
        is_bad = rank == 1 and (attempt, state.step) in [(0, 2), (1, 4)]
        model(ones(2) * (float("nan") if is_bad else 1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.step += 1
        state.commit()
    note("done", is_right=torch.allclose(model.module.weight, first - 2.5), attempt=attempt)
"""


def assert_rolled_back(job):
    """Twice, and the second time from what would have been the job's last commit."""
    assert set(job.statuses) == {0}
    resumed = sorted((note["attempt"], note["step"]) for note in job.notes("resumed"))
    assert resumed == [(0, 0), (0, 0), (1, 2), (1, 2), (2, 4), (2, 4)]
    assert [note["is_right"] for note in job.notes("done") if note["attempt"] == 2] == [True] * 2
    assert [incident["kind"] for incident in job.incidents] == ["non_finite"] * 2
    assert len(job.said("model.module.weight")) >= 2
