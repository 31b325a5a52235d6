"""Whatever a State is given comes back in the script's own objects, or is refused in good time."""

import copy
import dataclasses
import itertools
import sys
import types
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from rankwatch._state.adapters import loaders
from rankwatch._state.disk import restore
from rankwatch._state.errors import NotKept, StateError
from rankwatch._state.memory import from_memory
from support.slots import Slots, assert_same, forked, on_ranks
from support.states import Box, Holder, MasterSgd, Script, SlotsBox, Tiny
from support.training import Net, fingerprint, spread
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.core

STEPS = 6


def run(seed, kills=(), folder=None):
    """The script's outcome, or the step whose commit was refused."""
    script = Script(seed)
    slots = Slots(script.values)
    for step in range(STEPS):
        script.step(step)
        try:
            slots.commit(script.values)
        except NotKept:
            return step
        if step in kills:
            old, script = slots, Script(seed)
            slots = Slots(script.values)
            if folder is None:
                old.restore(script.values)
            else:
                old.save(folder / f"{seed}-{step}")
                assert restore.restore(folder / f"{seed}-{step}", script.values, 0, 1)
            old.close()
    slots.close()
    return script.outcome()


def check_generated(seeds, folder):
    warnings.simplefilter("ignore")
    refused = 0
    for seed in seeds:
        kills = (seed % 3, 3 + seed % 2)
        try:
            expected = run(seed)
            assert run(seed, kills) == expected
            assert seed % 4 or run(seed, kills, folder) == expected
        except Exception as error:
            raise AssertionError(f"with the seed {seed}") from error
        refused += isinstance(expected, int)
    assert refused < len(seeds) / 4


@forked
def test_a_generated_state_ends_as_an_undisturbed_one_or_is_refused(tmp_path):
    check_generated(range(80), tmp_path)


def resumed(build, change):
    """The changed values, the next script's own objects, and what its State holds."""
    values, names = build(), build()
    slots = Slots(values)
    change(values)
    return values, names, slots.commit(values).restore(dict(names))


def test_views_strided_and_sparse_tensors_and_slots_come_back_in_place():
    def build():
        flat = torch.zeros(4)
        return {
            "head": flat[:2],
            "flat": flat,
            "column": torch.zeros(2, 3)[:, 0],
            "spread": torch.zeros(1).expand(3),
            "grown": torch.zeros(1),
            "sparse": torch.eye(2).to_sparse(),
            "box": SlotsBox(0),
        }

    def change(values):
        for name in ("flat", "column"):
            values[name] += 1
        values["spread"][0] = 2
        values["grown"].resize_(3).fill_(4)
        values["sparse"] += torch.ones(2, 2).to_sparse()
        values["box"].first = 5
        values["tail"] = values["flat"][3:]

    values, names, restored = resumed(build, change)
    assert all(restored[name] is names[name] for name in names)
    assert_same(restored, values)
    names["flat"] += 1
    assert restored["tail"].tolist() == [2]


@forked
def test_optimizer_state_keeps_its_dtype_and_its_tensors():
    def build():
        model = nn.Linear(2, 2).bfloat16()
        optimizer = MasterSgd(model.parameters(), lr=torch.tensor(0.1))
        optimizer.state[model.weight].update(wide=torch.zeros(2, 2).double(), kind="text")
        return {"model": model, "optimizer": optimizer}

    values, names = build(), build()
    slots = Slots(values)
    values["model"](torch.rand(2).bfloat16()).sum().backward()
    values["optimizer"].step()
    values["optimizer"].param_groups[0]["lr"].mul_(0.5)

    def own():
        row, group = optimizer.state[names["model"].weight], optimizer.param_groups[0]
        return [optimizer.state, row, row["wide"], group, group["lr"]]

    optimizer = names["optimizer"]
    before = own()
    slots.commit(values).restore(names)
    assert list(map(id, own())) == list(map(id, before))
    assert_same(optimizer.state_dict(), values["optimizer"].state_dict())


@forked
def test_parameters_can_join_an_optimizer_and_a_layer_can_be_replaced():
    def build():
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
        return {"model": model, "optimizer": torch.optim.Adam(model[1].parameters())}

    def change(values):
        model = values["model"].requires_grad_()
        values["optimizer"].add_param_group({"params": model[0].parameters(), "lr": 0.5})
        model.register_buffer("added", torch.ones(3))
        model(torch.ones(2)).sum().backward()
        values["optimizer"].step()

    values, names, _ = resumed(build, change)
    assert names["optimizer"].param_groups[1]["params"][0] is names["model"][0].weight
    assert names["model"][0].weight.requires_grad
    for name, value in values.items():
        assert_same(names[name].state_dict(), value.state_dict())

    def replace(values):
        values["model"][1] = nn.Linear(2, 5)

    values, names, _ = resumed(lambda: {"model": build()["model"]}, replace)
    assert fingerprint(names["model"]) == fingerprint(values["model"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_comes_back():
    def build():
        return {"model": torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))}

    values, names, _ = resumed(build, lambda values: values["model"].eval())
    assert fingerprint(names["model"]) == fingerprint(values["model"])
    assert not names["model"].training


def test_a_new_object_goes_into_the_one_that_the_script_had_let_go_of():
    def build():
        model = nn.Linear(2, 2)
        model.register_forward_hook(lambda *_: None)
        return {
            "model": model,
            "best": copy.deepcopy(model),
            "steps": torch.optim.SGD([model.bias]),
        }

    def change(values):
        nn.init.ones_(values["model"].weight)
        values["best"] = copy.deepcopy(values["model"])
        values["steps"] = torch.optim.SGD(values["model"].parameters(), lr=3)

    _, names, restored = resumed(build, change)
    assert all(restored[name] is names[name] for name in names)
    assert names["best"].weight.sum() == 4
    (group,) = names["steps"].param_groups
    assert (group["lr"], id(group["params"][0])) == (3, id(names["model"].weight))


def test_a_loaders_dataset_stays_out_of_a_commit_wherever_the_loader_lies():
    def build():
        rows = torch.arange(100_000)
        loader = StatefulDataLoader(rows, 2)
        sampler = torch.utils.data.SequentialSampler(rows)
        return {"data": Box(loader, rows), "holder": Holder(loader), "sampler": sampler}

    def first_step(values, slots):
        for batch in values["data"].first:
            slots.commit(values)
            return batch.tolist()

    values, names = build(), build()
    loaders.follow(values)
    loaders.follow(names)
    slots = Slots(values)
    assert first_step(values, slots) == [0, 1]
    slots.restore(names)
    assert slots.writer.size < 100_000
    assert names["holder"].first is names["data"].first
    assert first_step(names, Slots(names)) == [2, 3]


def test_a_nested_loaders_refusal_keeps_its_own_advice():
    loader = StatefulDataLoader(range(4))
    early = iter(loader)
    loaders.follow(values := {"data": Box(loader, None)})
    next(early)
    with pytest.raises(StateError, match=r"call iter\(\) after\.$"):
        Slots(values).commit(values)


class Unloadable(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def test_what_would_not_come_back_is_refused_with_advice(monkeypatch):
    def define_late(_):
        late = dataclasses.make_dataclass("Late", [])
        late.__module__ = "__main__"
        monkeypatch.setattr(sys.modules["__main__"], "Late", late, raising=False)
        return late()

    def wrap(values):
        values["model"] = nn.DataParallel(values["model"])

    scheduler = torch.optim.lr_scheduler.LambdaLR
    for make, words in [
        (lambda _: StatefulDataLoader([1]), "a loader that was made after State"),
        (lambda values: scheduler(values["optimizer"], lambda _: 1), "Make it before State"),
        (lambda _: torch.optim.SGD(Tiny().parameters()), "a parameter that State was not given"),
        (lambda values: values["model"].add_module("more", Tiny()), "Build the whole model"),
        (lambda _: Unloadable(1, 2), "whose pickle does not load"),
        (define_late, "Define it before State"),
        (wrap, "Wrap it before State"),
    ]:
        values = {"model": (model := Tiny()), "optimizer": torch.optim.SGD(model.parameters())}
        slots = Slots(values)
        values["new"] = make(values)
        with pytest.raises(NotKept, match=words):
            slots.commit(values)
    counter = itertools.count()
    with pytest.raises(NotKept, match=r"variable counter, .* use state\.steps"):
        Slots({"steps": counter})


def test_a_commit_that_names_no_objects_is_filled_by_place():
    def unname(_, context):
        del context["homes"]
        context["rebound"] = ["options"]

    def build():
        model = nn.Linear(2, 2)
        return {"model": model, "best": model.state_dict(), "box": Box([]), "options": {}}

    values, names = build(), build()
    values |= {"best": copy.deepcopy(values["best"]), "options": {"rate": 1}}
    values["box"].first.append(1)
    nn.init.ones_(values["model"].weight)
    from_memory.load(Slots().commit(values).contents, restored := dict(names), unname)
    assert (names["box"], names["options"], restored["options"]) == (Box([1]), {}, {"rate": 1})
    assert fingerprint(names["model"]) == fingerprint(values["model"])
    assert_same(restored["best"], values["best"])


@forked
def test_torch_reads_new_and_nested_objects_and_gradients_from_a_save(tmp_path):
    values = {"box": Box(Tiny()), "best": None}
    slots, model = Slots(values), values["box"].first
    values["best"] = copy.deepcopy(model)
    model(torch.ones(2)).sum().backward()
    slots.commit(values).save(tmp_path)
    expected = {
        "best.linear.bias": model.linear.bias,
        "_objects.box.first.linear.bias": model.linear.bias,
        "_gradients.box.first.linear.bias": model.linear.bias.grad,
    }
    found = {key: torch.zeros(2) for key in expected}
    dcp.load(found, checkpoint_id=next(tmp_path.glob("save-*")))
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def learner(how=None, **options):
    torch.manual_seed(0)
    model = spread(Net(), how, **options)
    if torch.distributed.is_initialized():
        torch.manual_seed(torch.distributed.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def backward(model):
    model(torch.randn(4, 8)).square().mean().backward()


def accumulates_exactly(build, microbatch):
    """Three batches make a step, and a fault follows each commit."""

    def train(is_killed):
        slots = Slots(values := build())
        for number in range(7):
            microbatch(values["model"], number % 3 == 2)
            if number % 3 == 2:
                values["optimizer"].step()
                values["optimizer"].zero_grad()
            if is_killed:
                old, slots = slots.commit(values), Slots(values := build())
                old.restore(values)
        return fingerprint(values["model"])

    return train(is_killed=True) == train(is_killed=False)


def test_pending_gradients_are_kept_under_ddp_and_fsdp():
    def always(model, _):
        backward(model)

    def no_sync(model, is_last):
        model.require_backward_grad_sync = is_last
        backward(model)

    def skipping(model, is_last):
        layer = model.module.middle[1]
        layer.forward = torch.zeros_like if is_last else types.MethodType(nn.Linear.forward, layer)
        no_sync(model, is_last)

    def unreduced(model, is_last):
        model.set_requires_gradient_sync(is_last)
        backward(model)

    def partly_reduced(model, is_last):
        model.set_requires_all_reduce(is_last)
        backward(model)

    def main(_):
        mixed = torch.distributed.fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float64)
        for how, options, microbatch in [
            ("ddp", {}, always),
            ("ddp", {}, no_sync),
            ("ddp", {"gradient_as_bucket_view": True}, no_sync),
            ("ddp", {"find_unused_parameters": True}, skipping),
            ("fsdp", {}, always),
            ("fsdp", {}, unreduced),
            ("fsdp", {"mp_policy": mixed}, unreduced),
            ("hsdp", {}, partly_reduced),
        ]:
            is_exact = accumulates_exactly(lambda: learner(how, **options), microbatch)  # noqa: B023
            assert is_exact, (how, options, microbatch)

    on_ranks(2, main)


def test_nested_objects_and_reduced_gradients_move_to_another_world_size(tmp_path):
    def build():
        values = learner("fsdp")
        return {"box": Box(values["model"], values["optimizer"])}

    def whole(box):
        weight = box.first.last.weight
        held = (weight, weight.grad, box.second.state[weight]["exp_avg"])
        return [tensor.full_tensor().tolist() for tensor in held]

    def save(_):
        slots, box = Slots(values := build()), values["box"]
        backward(box.first)
        box.second.step()
        box.second.zero_grad()
        backward(box.first)
        slots.commit(values).save(tmp_path)
        return whole(box)

    def resume(_):
        values = build()
        assert restore.restore(tmp_path, values, 0, 1)
        return whole(values["box"])

    assert on_ranks(2, save)[:1] == on_ranks(1, resume)


def test_gradients_that_a_step_has_used_cost_nothing_if_they_are_zeroed():
    def sizes(how, options, before, after):
        slots, found = Slots(values := learner(how, **options)), set()
        for _ in range(4):
            before(values["optimizer"])
            backward(values["model"])
            values["optimizer"].step()
            after(values["optimizer"])
            slots.commit(values)
            found.add(len(slots.writer.capture(values, {}).tensors))
        return found

    def drop(optimizer):
        optimizer.zero_grad()

    def fill(optimizer):
        optimizer.zero_grad(set_to_none=False)

    def main(_):
        for kind in [(None, {}), ("ddp", {"gradient_as_bucket_view": True}), ("fsdp", {})]:
            least = sizes(*kind, id, drop)
            for zeroing in [(drop, id), (fill, id), (id, fill)]:
                assert sizes(*kind, *zeroing) == least
            assert max(sizes(*kind, id, id)) > max(least)

    on_ranks(1, main)


@pytest.mark.parametrize("killed_after", [1, 2, 3])
def test_a_script_that_never_zeroes_its_gradients_resumes_exactly_or_is_refused(killed_after):
    def train(values, slots, steps):
        for _ in range(steps):
            backward(values["model"])
            values["optimizer"].step()
            slots.commit(values)
        return fingerprint(values["model"])

    def main(_):
        expected = train(values := learner(None), Slots(values), 5)
        train(values := learner(None), before := Slots(values), killed_after)
        after = Slots(values := learner(None))
        before.restore(values)
        if killed_after == 1:
            with pytest.raises(NotKept, match=r"not zeroed .* optimizer\.zero_grad"):
                train(values, after, 4)
        else:
            assert train(values, after, 5 - killed_after) == expected

    on_ranks(1, main)


@pytest.mark.slow
@forked
def test_a_backward_pass_in_a_compiled_function_leaves_pending_gradients():
    slots = Slots(values := learner())
    compiled = torch.compile(backward, backend="eager")
    compiled(values["model"])
    values["optimizer"].step()
    values["optimizer"].zero_grad()
    compiled(values["model"])
    restored = slots.commit(values).restore(learner())
    assert_same(restored["model"].last.weight.grad, values["model"].last.weight.grad)


@forked
def test_a_gan_may_add_to_used_gradients_that_it_zeroes_before_their_step():
    def train(is_killed):
        def build():
            torch.manual_seed(0)
            nets = [nn.Linear(2, 2), nn.Linear(2, 1)]
            return {"nets": nets, "optimizers": [torch.optim.Adam(n.parameters()) for n in nets]}

        slots = Slots(values := build())
        for number in range(4):
            for optimizer in values["optimizers"]:
                optimizer.zero_grad(set_to_none=number < 2)
                nn.Sequential(*values["nets"])(torch.randn(2)).sum().backward()
                optimizer.step()
            slots.commit(values)
            if is_killed and number == 1:
                old, slots = slots, Slots(values := build())
                old.restore(values)
        return list(map(fingerprint, values["nets"]))

    assert train(is_killed=True) == train(is_killed=False)
