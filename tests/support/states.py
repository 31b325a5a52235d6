"""Makes up scripts: a State of random values, and random changes to it between commits."""

import collections
import copy
import dataclasses
import functools
import random
import threading
import types

import numpy
import torch
from torch import nn


@dataclasses.dataclass
class Box:
    first: object = None
    second: object = None


@dataclasses.dataclass(slots=True)
class SlotsBox:
    first: object = None
    second: object = None


class Guarded(Box):
    """Keeps its lock out of its pickles."""

    def __init__(self, first, second):
        super().__init__(first, second)
        self.lock = threading.Lock()

    def __getstate__(self):
        return vars(self) | {"lock": None}


class Holder(Box):
    """Its state is its attributes, whatever those refer to."""

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


Pair = collections.namedtuple("Pair", "first second")


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(2, 2), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return self.dropout(self.linear(x.to(self.linear.weight.dtype))).float() * self.calls


class MasterSgd(torch.optim.Optimizer):
    """Keeps its momentum in float64."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (one for one in group["params"] if one.grad is not None):
                row = self.state[parameter]
                row.setdefault("wide", torch.zeros_like(parameter, dtype=torch.float64))
                parameter -= group["lr"] * row["wide"].mul_(0.9).add_(parameter.grad)


class Script:
    """`names` are its variables: it changes objects through those, and through the State."""

    def __init__(self, seed):
        self._seed, self._random = seed, random.Random(seed)
        torch.manual_seed(seed)
        self.names = []
        self.values = {}
        for number in range(self._random.randint(2, 6)):
            self.values[f"v{number}"] = self._make(2, self.names)
        self.names = [one for one in self.names if self._random.random() < 0.8]

    def _make(self, depth, known):
        choice = self._random.choice
        tensors = [one for one in known if _is_dense(one) and one.dim() and len(one) > 1]
        models = [one for one in known if isinstance(one, Tiny)]
        optimizers = [one for one in known if isinstance(one, torch.optim.Optimizer)]
        makers = [
            lambda: self._random.random(),
            lambda: torch.randn(4, 3).to(choice([torch.float32, torch.bfloat16, torch.int64])),
            lambda: torch.randn(3, 4)[:, ::2],
            lambda: torch.eye(2).to_sparse(layout=choice([torch.sparse_coo, torch.sparse_csr])),
            lambda: numpy.zeros(3),
            lambda: random.Random(1),
            lambda: bytearray(1),
            lambda: Tiny().to(choice([torch.float32, torch.bfloat16])),
            Tiny,
        ]
        if known:
            makers += [lambda: choice(known)] * 2
        if tensors:
            makers += [lambda: choice(tensors)[1:], lambda: choice(tensors).detach().t()]
        if models:
            steppers = [MasterSgd, functools.partial(torch.optim.Adam, lr=0.01)]
            makers += [lambda: choice(steppers)(choice(models).parameters())] * 3
            makers += [lambda: copy.deepcopy(choice(models)), lambda: choice(models).state_dict()]
        if optimizers:
            makers += [lambda: torch.optim.lr_scheduler.ExponentialLR(choice(optimizers), 0.9)] * 2
        if depth:
            kinds = [
                *(Box, SlotsBox, Guarded, Pair),
                lambda *items: list(items),
                lambda *items: items,
                lambda *items: collections.deque(items),
                lambda first, second: {"first": first, 2: second},
                lambda first, second: collections.OrderedDict(first=first, second=second),
                lambda first, second: types.SimpleNamespace(first=first, second=second),
            ]
            makers += [lambda: choice(kinds)(*(self._make(depth - 1, known) for _ in "ab"))] * 6
            if known:
                makers.append(lambda: Holder(choice(known), torch.zeros(2)))
        known.append(value := choice(makers)())
        return value

    def step(self, number):
        self._random = random.Random(f"{self._seed} {number}")
        reachable = _reachable(self.values)
        for value in reachable:
            if self._random.random() < 0.7:
                self._change(value, reachable)
        if self._random.random() < 0.5:
            key = f"v{self._random.randint(0, 6)}"
            self.values[key] = self._make(1, reachable)

    def _change(self, value, known):
        chance = self._random.random()
        if isinstance(value, Tiny):
            if chance < 0.2:
                value.train(not value.training)
            elif chance < 0.3:
                value.linear.bias.requires_grad_(not value.linear.bias.requires_grad)
            value(torch.randn(3, 2)).sum().backward()
        elif isinstance(value, torch.optim.Optimizer):
            if chance < 0.6:
                value.step()
                value.zero_grad(set_to_none=chance < 0.3)
        elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            value.step()
        elif isinstance(value, torch.Tensor):
            (value if value.layout is torch.strided else value.values()).detach().add_(1)
        elif isinstance(value, numpy.ndarray):
            value += chance
        elif isinstance(value, random.Random):
            value.random()
        elif isinstance(value, bytearray):
            value.append(7)
        elif isinstance(value, list | collections.deque):
            value.reverse() if chance < 0.5 else value.append(chance)
        elif chance < 0.3 and not isinstance(value, tuple | float | Holder):
            new = threading.Lock() if chance < 0.003 else self._make(0, list(known))
            value.update(first=new) if isinstance(value, dict) else setattr(value, "first", new)

    def outcome(self):
        """All contents, which objects are one, and which of them the script's variables name."""
        reachable = _reachable(self.values)
        numbers = {id(one): number for number, one in enumerate(reachable)}

        def refer(value):
            return value if isinstance(value, float) else numbers.get(id(value))

        described = [
            (type(one).__name__, _contents(one), list(map(refer, _inside(one))))
            for one in reachable
        ]
        # A new optimizer or scheduler goes into the one that it has replaced, if the classes agree.
        unnamed = (float, tuple, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
        names = [numbers.get(id(one)) for one in self.names if not isinstance(one, unnamed)]
        return described, sorted(self.values), names, torch.get_rng_state().tolist()


def _is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _inside(value):
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | collections.deque):
        return list(value)
    if isinstance(value, Box | SlotsBox | types.SimpleNamespace):
        return [value.first, value.second]
    return []


def _reachable(values):
    found, waiting = {}, [values[key] for key in sorted(values)]
    while waiting:
        value = waiting.pop(0)
        if id(value) not in found and not isinstance(value, float):
            found[id(value)] = value
            waiting += _inside(value)
    return list(found.values())


def _contents(value):
    if isinstance(value, torch.Tensor):
        return repr((value.dtype, value.requires_grad, value.detach().to_dense().tolist()))
    if isinstance(value, Tiny):
        gradients = [one.grad for one in value.parameters()]
        held = [*value.parameters(), *value.buffers(), *gradients]
        return value.dropout.training, list(map(_contents, held))
    if isinstance(value, torch.optim.Optimizer):
        rows = [value.state.get(one, {}).values() for one in value.param_groups[0]["params"]]
        return value.param_groups[0]["lr"], [list(map(_contents, row)) for row in rows]
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return value.last_epoch
    if isinstance(value, numpy.ndarray | bytearray):
        return list(value)
    return value.getstate() if isinstance(value, random.Random) else None
