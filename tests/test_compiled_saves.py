"""A save resumes exactly, whichever modules the two scripts give to `torch.compile`."""

import copy
import dataclasses
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from rankwatch._state.adapters.wrappers import uncompiled
from rankwatch._state.compare import weights
from rankwatch._state.disk import restore
from support.slots import Slots, assert_same, forked, on_ranks
from support.training import Net, spread
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

SAMPLES = Path(__file__).parent / "samples"


def compiled(module):
    return torch.compile(module, backend="eager")


class Counting(Net):
    """Has a buffer that its `state_dict` leaves out, and one that it gets late."""

    def __init__(self):
        super().__init__(width=5)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.middle[0].register_buffer("late", None)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Average:
    """Hands its module's state on, as libraries for averaged weights do."""

    def __init__(self, module):
        self.module = module

    def state_dict(self):
        return {"weights": self.module.state_dict()}

    def load_state_dict(self, state):
        self.module.load_state_dict(state["weights"])


@dataclasses.dataclass
class Box:
    layer: object


def build(where, how=None):
    torch.manual_seed(0)
    raw = Counting()
    twin = copy.deepcopy(raw)
    if where == "blocks":
        raw.middle, raw.norm = nn.ModuleList(map(compiled, raw.middle)), compiled(raw.norm)
    model = spread(compiled(raw) if where == "inside" and how == "ddp" else raw, how)
    if where == "outside":
        model, twin = compiled(model), compiled(twin)
    optimizer = torch.optim.AdamW(model.named_parameters(), 0.01)
    values = {"model": model, "optimizer": optimizer, "average": Average(twin), "step": 0}
    torch.manual_seed(1 + (torch.distributed.get_rank() if how else 0))
    return values | {"raw": raw, "best": copy.deepcopy(model.state_dict()), "box": Box(raw.last)}


def train(values, steps):
    """Every other step leaves its gradients pending."""
    model, optimizer = values["model"], values["optimizer"]
    for _ in range(steps):
        model(torch.randn(4, 8)).square().mean().backward()
        values["step"] += 1
        if values["step"] % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if values["step"] == 2:
            values["best"] = copy.deepcopy(model.state_dict())
            values["average"].module.last.bias.data += 1
    return values


def outcome(values):
    optimizer = values["optimizer"].state_dict()
    assert optimizer["param_groups"][0]["param_names"] == [
        *dict(values["model"].named_parameters())
    ]
    assert list(values["best"]) == [
        key for key in values["model"].state_dict() if "late" not in key
    ]
    tables = [values["model"].state_dict(), values["best"], values["average"].module.state_dict()]
    plain = [{uncompiled(key): item for key, item in table.items()} for table in tables]
    return [plain, optimizer["state"], values["raw"].calls, torch.get_rng_state()]


def save(values, folder):
    slots = Slots(values)
    train(values, 3)
    return slots.commit(values).save(folder)


@pytest.mark.core
@forked
def test_wrappers_may_come_and_go(tmp_path):
    # The names are what matters here, and tracing each model would take long.
    torch.compiler.set_stance("force_eager")
    for then, now in itertools.permutations([None, "outside", "blocks"], 2):
        values = build(then)
        slots, raw = Slots(values), values["raw"]
        train(values, 3)
        raw.norm.eval()
        raw.middle[1].bias.requires_grad_(False)
        raw.middle[0].late = torch.ones(2)
        values["box"] = Box(raw.middle[2].weight)
        slots.commit(values).save(folder := tmp_path / f"{then}-{now}")
        expected = outcome(train(values, 3))

        values = build(now)
        own = dict(values)
        assert restore.restore(folder, values, 0, 1)
        assert all(values[name] is own[name] for name in ("model", "raw", "optimizer"))
        assert values["box"].layer is own["raw"].middle[2].weight
        assert_same(outcome(train(values, 3)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "then", "now"),
    [("ddp", None, "outside"), ("ddp", "inside", None), ("fsdp", "blocks", None)],
)
def test_they_may_on_several_ranks_and_at_another_size(tmp_path, how, then, now):
    def whole(values):
        found = outcome(values)
        trained = {uncompiled(key): item for key, item in values["model"].named_parameters()}
        found = tree_map_only(DTensor, DTensor.full_tensor, [trained, found[1]])
        return tree_map_only(torch.Tensor, torch.Tensor.tolist, found)

    def main(rank):
        torch.compiler.set_stance("force_eager")
        save(values := build(then, how), tmp_path)
        saved, expected = whole(values), outcome(train(values, 3))
        restore.restore(tmp_path, values := build(now, how), rank, 3)
        assert_same(outcome(train(values, 3)), expected)
        return saved

    def resized(rank):
        restore.restore(tmp_path, values := build(now, how), rank, 2)
        return whole(values)

    compiled(nn.Identity())  # Its slow imports are made once, before the ranks are forked.
    saved = on_ranks(3, main)[0]
    assert on_ranks(2, resized) == [saved] * 2


@forked
def test_a_save_of_format_1_resumes_into_a_compiled_model(tmp_path):
    shutil.copytree(SAMPLES / "save-format-1", tmp_path / "state")
    layer = compiled(nn.Linear(2, 3, bias=False))
    values = {"layer": layer, "step": 0, "own": None, "scale": nn.Parameter(torch.zeros(()))}
    assert restore.restore(tmp_path / "state", values, 0, 1)
    assert layer.weight.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_starting_weights_are_compared_through_the_wrapper():
    then = weights.take({"model._orig_mod.weight": torch.zeros(4)})
    now = weights.take({"model.weight": torch.ones(4)})
    assert weights.compare(then, now) == (weights.Likeness.OTHER, "model.weight")


SCRIPT = """
    init()
    torch.manual_seed(0)
    nn = torch.nn
    model = DDP(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)))
    if "COMPILE" in os.environ:
        model = torch.compile(model, backend="eager")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    state = rankwatch.State(model=model, optimizer=optimizer, step=0)
    note("began", step=state.step)
    while state.step < int(os.environ["STOP"]):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.step += 1
        state.commit()
    note("ended", weights=[tensor.tolist() for tensor in model.state_dict().values()])
"""


@pytest.mark.slow
def test_a_job_turns_compiling_on_and_off(run, tmp_path):
    for began, more in ((0, {}), (2, {"COMPILE": "1"}), (4, {})):
        job = run(SCRIPT, f"--state-dir={tmp_path}/s", ranks=1, env={"STOP": f"{began + 2}"} | more)
        assert (job.statuses, job.notes("began")[0]["step"]) == ([0], began)
        assert not job.said("warning")
    undisturbed = run(SCRIPT, ranks=1, env={"STOP": "6"})
    assert job.notes("ended")[0]["weights"] == undisturbed.notes("ended")[0]["weights"]
