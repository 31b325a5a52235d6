"""What a commit keeps, and how it comes back into the script's own objects."""

import argparse
import collections
import copy
import dataclasses
import enum
import gc
import random
import threading

import numpy
import pytest
import torch
from rankwatch._state.adapters import buckets
from rankwatch._state.errors import StateError
from rankwatch._state.memory import from_memory
from rankwatch._state.memory.contents import Contents
from support.slots import Slots, assert_same, forked, on_ranks
from support.training import Net, fingerprint, make, spread, train
from torch import nn

pytestmark = pytest.mark.core


@dataclasses.dataclass
class Progress:
    best: float = 0.0
    losses: list = dataclasses.field(default_factory=list)


class Stage(enum.Enum):
    WARM = 1
    DECAY = 2


Pair = collections.namedtuple("Pair", "left right")


class Average:
    """Its `state_dict` gives out the very tensor that it goes on changing."""

    def __init__(self):
        self.mean = torch.zeros(3)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Recipient:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.state = state


def test_plain_values_come_back():
    values = {
        "numbers": [1, 2.5, 10**30, 1j, True, None, "text", b"bytes"],
        "nested": {1: {"1": (2, [3])}, "set": {4, 5}},
        "counter": collections.Counter("hello"),
        "window": collections.deque([1, 2], maxlen=2),
        "progress": Progress(0.5, [1.0]),
        "options": argparse.Namespace(rate=0.1),
        "stage": Stage.DECAY,
        "pair": Pair(torch.ones(2), 2),
    }
    assert_same(Slots().commit(values).restore(dict.fromkeys(values)), values)


def test_tensors_of_every_kind_come_back():
    base = torch.randn(4, 6)
    kinds = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint8, torch.complex128]
    tensors = [base.to(kind) for kind in kinds]
    tensors += [base, base.T, base[1:, ::2], base[0], base[0, 0], base[:0], base[:1].expand(3, 6)]
    tensors += [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), base.to_sparse()]
    tensors += [(z := torch.randn(3, dtype=torch.complex64)), z.conj(), z.conj().imag, z.imag]
    tensors += [nn.Parameter(base), base.clone().requires_grad_(), nn.Parameter(base).sum()]
    found = Slots().commit({"tensors": tensors}).restore({"tensors": None})["tensors"]
    assert_same(found, tensors)
    assert [tensor.requires_grad for tensor in found] == [
        tensor.requires_grad for tensor in tensors
    ]
    assert found[12].is_contiguous(memory_format=torch.channels_last)


@forked
def test_values_are_those_of_the_call():
    def build():
        values = make()
        ema = torch.optim.swa_utils.AveragedModel(values["model"])
        return values | {"ema": ema, "average": Average(), "losses": [], "array": numpy.zeros(2)}

    def advance(values):
        train(values, 1)
        values["ema"].update_parameters(values["model"])
        values["average"].mean += 1
        values["losses"].append(torch.rand(()))
        values["array"] += 1

    def contents(values):
        states = {
            k: value.state_dict() for k, value in values.items() if hasattr(value, "state_dict")
        }
        return copy.deepcopy(values | states | {"array": list(values["array"])})

    values, slots = build(), Slots()
    for _ in range(3):
        advance(values)
        slots.commit(values)
    expected = contents(values)
    advance(values)
    assert_same(contents(slots.restore(build())), expected)


def test_the_scripts_other_names_for_its_objects_stay_good():
    def build():
        return {
            "losses": [],
            "seen": set(),
            "progress": Progress(),
            "total": torch.zeros(2),
            "array": numpy.zeros(2),
            "scale": nn.Parameter(torch.ones(())),
            "parts": {"nets": [Net(), Net()], "count": 0},
        }

    values = build()
    values["losses"].append(1.0)
    values["seen"].add(3)
    values["progress"].losses.append(2.0)
    values["total"] += 4
    values["array"] += 5
    values["scale"].data += 5
    values["parts"]["count"] = 7
    names = build()
    net = names["parts"]["nets"][1]
    restored = Slots().commit(values).restore(dict(names))
    assert all(restored[name] is names[name] for name in names)
    assert_same(names | {"parts": 0, "array": 0}, values | {"parts": 0, "array": 0})
    assert (list(names["array"]), names["parts"]["count"]) == ([5, 5], 7)
    assert fingerprint(net) == fingerprint(values["parts"]["nets"][1])


@pytest.mark.parametrize("knows_given", [True, False])
@forked
def test_an_old_copy_of_the_weights_does_not_overwrite_the_model(knows_given):
    def build():
        values = make()
        return values | {"best": values["model"].state_dict()}

    values = build()
    slots = Slots(values if knows_given else None)
    values["best"] = copy.deepcopy(train(values, 1)["model"].state_dict())
    restored = slots.commit(train(values, 1)).restore(build())
    assert fingerprint(restored["model"]) == fingerprint(values["model"])
    assert_same(restored["best"], values["best"])


def test_a_constant_that_a_keyword_began_as_is_left_alone():
    defaults = {"rate": 1}
    slots = Slots({"options": defaults}).commit({"options": {"rate": 2}, "added": 3})
    assert slots.restore({"options": defaults}) == {"options": {"rate": 2}, "added": 3}
    assert defaults == {"rate": 1}


@forked
def test_every_change_to_a_model_or_an_optimizer_shows():
    """A commit reuses what it knows of their tensors from the one before."""
    changes = [
        "model.first.bias.data = torch.randn(37)",
        "model.first.bias.data = model.first.bias.data[:5]",
        "model.last.bias.data = model.last.bias.data.view(1, 1)",
        "model.norm.running_mean = model.norm.running_mean.view(torch.int32)",
        "model.middle[0].weight = model.middle[1].weight",
        "model.middle[0].weight = nn.Parameter(torch.randn(37, 37))",
        "model.middle[2].weight.data = model.middle[2].weight.data.T",
        "model.norm._buffers['renamed'] = model.norm._buffers.pop('num_batches_tracked')",
        "model.register_buffer('sparse', torch.eye(3).to_sparse())",
        "model.sparse.mul_(2)",
        "del model.sparse",
        "row['step'] = 3",
        "row['step'] = 4",
        "row['step'] = torch.ones((), requires_grad=True)",
        "row['step'].data += 1",
        "row['other'] = row.pop('step').detach()",
        "optimizer.param_groups[0]['lr'] = 7",
    ]
    values = {name: train(make(), 1)[name] for name in ("model", "optimizer")}
    scope = values | {
        "torch": torch,
        "nn": nn,
        "row": next(iter(values["optimizer"].state.values())),
    }
    slots = Slots().commit(values)
    for change in changes:
        exec(change, scope)
        for _ in range(2):
            found = {name: Recipient() for name in values}
            slots.commit(values).restore(found)
            for name, value in values.items():
                assert_same(found[name].state, value.state_dict())


def test_tied_weights_are_kept_once():
    def build():
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
        model[1].weight = model[0].weight
        return {"model": model}

    slots = Slots().commit(values := build())
    assert slots.writer.size < 1.1 * 512 * 512 * 4
    assert fingerprint(slots.restore(build())["model"]) == fingerprint(values["model"])


def test_generators_go_on_where_they_were():
    def build():
        own = [torch.Generator(), random.Random(), numpy.random.default_rng()]
        return {"own": [*own, numpy.random.RandomState()]}

    def draw(own):
        shared = [torch.rand(()).item(), random.gauss(0, 1), numpy.random.randn()]
        return [
            *shared,
            torch.rand((), generator=own[0]).item(),
            *(generator.random() for generator in own[1:]),
        ]

    values, again = build(), build()
    draw(values["own"])
    slots = Slots().commit(values)
    expected, own = draw(values["own"]), list(again["own"])
    slots.restore(again)
    assert draw(own) == expected


def test_a_growing_state_leaves_the_other_slot_whole():
    values, slots = {"rows": []}, Slots()
    for count in range(1, 8):
        before = slots.latest
        values["rows"].append(torch.full((200_000,), count))
        slots.commit(values)
        if count > 1:
            from_memory.load(Contents(before), older := {"rows": []}, lambda *_: None)
            assert_same(older["rows"], values["rows"][:-1])
    assert_same(slots.restore({"rows": []}), values)


def test_a_value_that_cannot_be_kept_is_named():
    for value in (threading.Lock(), lambda: 0, (letter for letter in "ab")):
        with pytest.raises(TypeError, match=r"cannot keep odd, .* state_dict"):
            Slots().commit({"step": 1, "odd": value})


@forked
def test_a_commit_that_does_not_fit_is_refused():
    slots = Slots().commit(train(make(), 1))
    sgd = torch.optim.SGD(Net().parameters())
    for values, words in [
        (make(width=5), "model cannot load its state .*size mismatch"),
        (make() | {"optimizer": sgd}, "optimizer is of class AdamW there, and SGD here"),
        (make() | {"model": None}, "model is of class Net there"),
        (make() | {"epoch": 0}, "it has the keywords"),
    ]:
        with pytest.raises(StateError, match=words):
            slots.restore(values)


def resumes_exactly(how, stops=(0, 1, 3), inner=False, **options):
    def given(values):
        return values | {"model": values["model"].module} if inner else values

    expected, found = fingerprint(train(make(how, **options), 5)["model"]), []
    for stop in stops:
        values = make(how, **options)
        slots = Slots().commit(given(values))
        for _ in range(stop):
            slots.commit(given(train(values, 1)))
        values = make(how, **options)
        assert slots.restore(given(values))["step"] == stop
        found.append(fingerprint(train(values, 5 - stop)["model"]))
    return found == [expected] * len(stops)


def test_three_ranks_resume_bit_for_bit():
    def main(_):
        assert resumes_exactly("fsdp")
        assert resumes_exactly("ddp")
        assert resumes_exactly("ddp", [2], inner=True)
        assert resumes_exactly("ddp", [2], gradient_as_bucket_view=True)
        assert resumes_exactly("ddp", [2], find_unused_parameters=True)
        # The model is one for which the order of the buckets matters.
        buckets.replay = lambda *_: None
        assert not resumes_exactly("ddp", [2])

    on_ranks(3, main)


@pytest.mark.slow
def test_zero_sparse_gradients_and_a_communication_hook_resume_bit_for_bit():
    def build(rank):
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Embedding(20, 8, sparse=True), Net())
        inner[1].middle[1].bias.requires_grad_(False)
        model = spread(inner, "ddp")
        zero = ZeroRedundancyOptimizer(inner[1].parameters(), torch.optim.Adam, lr=0.01)
        plain = torch.optim.SGD(inner[0].parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(zero, 0.5)
        hooked = spread(Net(), "ddp")
        hooked.register_comm_hook(None, fp16_compress_hook)
        plain.add_param_group({"params": hooked.parameters()})
        torch.manual_seed(rank)
        return {"models": [model, hooked], "steppers": [zero, plain, scheduler]}

    def advance(values, steps):
        (model, hooked), steppers = values["models"], values["steppers"]
        for _ in range(steps):
            (model(torch.randint(20, (4,))) * hooked(torch.randn(4, 8))).mean().backward()
            for stepper in steppers:
                stepper.step()
            model.zero_grad()
            hooked.zero_grad()
        return fingerprint(model), fingerprint(hooked)

    def main(rank):
        advance(values := build(rank), 2)
        slots = Slots().commit(values)
        assert advance(values, 2) == advance(slots.restore(build(rank)), 2)

    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    on_ranks(3, main)


def test_buckets_are_kept_in_a_script_that_freezes_the_collector():
    def main(_):
        expected = fingerprint(train(make("ddp"), 4)["model"])
        again, values = make("ddp"), train(make("ddp"), 2)
        gc.freeze()
        assert fingerprint(train(Slots().commit(values).restore(again), 2)["model"]) == expected

    on_ranks(3, main)
