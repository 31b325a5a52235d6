"""`rankwatch export`, judged by what the plain model loads from its files."""

import collections
import copy
import dataclasses
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from rankwatch._cli import export as command
from rankwatch._state.adapters import wrappers
from rankwatch._state.disk import drafts, records, saver, saves
from rankwatch._state.errors import StateError
from rankwatch._state.values import capture
from support.jobs import RANKWATCH
from support.slots import Forked, Slots, assert_same, forked, on_ranks
from support.training import make, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._pytree import tree_map_only

safetensors = pytest.importorskip("safetensors.torch")
SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def exported(folder, keyword, file):
    command.export(folder, keyword, file)
    return torch.load(file) if file.suffix == ".pt" else safetensors.load_file(file)


def assert_loads(folder, keyword, plain, expected):
    for suffix in ("pt", "safetensors"):
        found = exported(folder, keyword, folder.parent / f"out.{suffix}")
        assert_same({key: found[key] for key in expected}, dict(expected))
        plain.load_state_dict(found, strict=True)


def assert_refused(folder, keyword, file, words):
    before = {path: path.read_bytes() for path in file.parent.glob("*") if path.is_file()}
    with pytest.raises(StateError, match=words):
        command.export(folder, keyword, file)
    assert {path: path.read_bytes() for path in file.parent.glob("*") if path.is_file()} == before


def save_on_ranks(size, state, build):
    """Returns rank 0's model, as torch itself gathers it."""

    def main(rank):
        Slots().commit(values := build(rank)).save(state)
        whole = tree_map_only(DTensor, DTensor.full_tensor, values["model"].state_dict())
        if rank == 0:
            torch.save(list(whole.values()), state.parent / "expected")

    on_ranks(size, main)
    return torch.load(state.parent / "expected")


@pytest.mark.parametrize(
    ("how", "size"),
    [
        ("ddp", 2),
        pytest.param("fsdp", 3, marks=pytest.mark.core),
        pytest.param("hsdp", 4, marks=pytest.mark.slow),
    ],
)
def test_a_trained_model_and_its_optimizer_come_out_whole(state, how, size, capfd):
    tensors, plain = save_on_ranks(size, state, lambda _: train(make(how), 2)), make()
    model = plain["model"]
    assert_loads(state, "model", model, dict(zip(model.state_dict(), tensors, strict=True)))
    assert "the first rank's are used: model.norm.running_mean and 1" in capfd.readouterr().err
    plain["optimizer"].load_state_dict(exported(state, "optimizer", state.parent / "optimizer.pt"))
    assert plain["optimizer"].state[model.first.weight]["exp_avg"].shape == (37, 8)
    assert exported(state, "step", state.parent / "step.pt") == 2


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 6), nn.Linear(6, 12), nn.Linear(12, 6), nn.Linear(6, 10))
    model[3].weight = model[0].weight
    return model


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
def test_tensor_parallel_shards_and_tied_weights(state, shape):
    def build(_):
        mesh = torch.distributed.init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        plan = {"1": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(tied(), mesh["tensor"], plan)
        return {"model": fully_shard(model, mesh=mesh["data"]) if shape[0] > 1 else model}

    save_on_ranks(shape[0] * shape[1], state, build)
    assert_loads(state, "model", tied(), tied().state_dict())
    found = torch.load(state.parent / "out.pt")
    assert found["0.weight"].data_ptr() == found["3.weight"].data_ptr()


class Owner(nn.Module):
    """Calls its own child `module`."""

    def __init__(self, module):
        super().__init__()
        self.module = module


@dataclasses.dataclass
class Box:
    net: object


@pytest.mark.core
def test_wrappers_go_at_any_depth_and_a_child_named_module_stays(state):
    def nest(compiled, ddp, replicas, checkpointed):
        torch.manual_seed(0)
        inner = Owner(compiled(ddp(Owner(checkpointed(compiled(nn.BatchNorm1d(2)))))))
        return compiled(nn.ModuleDict({"module": inner, "head": replicas(nn.Linear(2, 2))}))

    def build(_):
        model = nest(
            lambda part: torch.compile(part, backend="eager"),
            DDP,
            nn.DataParallel,
            checkpoint_wrapper,
        )
        best = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        return {"model": model, "best": best, "box": Box(DDP(Owner(nn.Linear(1, 1))))}

    save_on_ranks(1, state, build)
    plain = nest(*[lambda part: part] * 4)
    for keyword in ("best", "model"):
        assert_loads(state, keyword, plain, copy.deepcopy(plain.state_dict()))
    assert torch.load(state.parent / "out.pt")._metadata == plain.state_dict()._metadata
    assert list(exported(state, "box.net", state.parent / "out.pt")) == [
        "module.weight",
        "module.bias",
    ]
    assert_refused(state, "box", state.parent / "out.pt", "needs test_export.Box.*Choose from: net")


@forked
def test_a_model_that_was_made_after_state(state):
    values = {"model": nn.DataParallel(nn.Linear(2, 2)), "copy": None}
    slots = Slots(values)
    slots.commit(values | {"copy": (late := Owner(nn.Linear(2, 2)))}).save(state)
    assert_loads(state, "copy", Owner(nn.Linear(2, 2)), late.state_dict())


def test_what_differs_by_rank_is_joined_or_refused(state):
    def stages():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))

    def build(rank):
        mesh, own = torch.distributed.init_device_mesh("cpu", (2,)), torch.full((2,), rank)
        model, counting = stages()[rank : rank + 1], nn.Linear(1, 1, bias=False)
        counting.register_buffer("seen", own + 5)
        nn.init.ones_(counting.weight)
        torch.manual_seed(rank)
        return {
            **{"model": model, "counting": counting, "average": stages() if rank else None},
            **{
                "expert": nn.Linear(2, 2, bias=False).apply(
                    lambda part: part.weight.data.add_(rank)
                )
            },
            "own": rank,
            "replica": DTensor.from_local(own, mesh, [Replicate()]),
            "term": DTensor.from_local(own + 1, mesh, [Partial()]),
        }

    save_on_ranks(2, state, build)
    for keyword in ("model", "average"):
        assert_loads(state, keyword, stages(), stages().state_dict())
    file = state.parent / "out.pt"
    assert exported(state, "counting", file)["seen"].tolist() == [5, 5]
    for keyword in ("expert", "own", "replica"):
        assert_refused(state, keyword, file, f"{keyword}[.a-z]* differs between the ranks")
    assert_refused(state, "term", file, "yet to be reduced")


def test_each_file_type_holds_what_it_can(state):
    dtypes = ["bool", "uint8", "uint32", "int16", "bfloat16", "float64", "complex64", "float8_e5m2"]
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in dtypes}
    tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(2), "é": torch.rand(2, 3).T}
    plain = {
        1: (None, "a", 2.5),
        "of torch": [torch.bfloat16, torch.Size([2]), torch.device("cpu")],
    }
    plain |= {"counter": collections.Counter([3, 3]), "none": {}, "set": {1}}
    odd = {"sparse": torch.eye(2).to_sparse(), "wide": torch.ones(1, dtype=torch.complex128)}
    values = {"tensors": tensors, "plain": plain, "odd": odd, "one": torch.ones(2), "loop": []}
    values |= {"frozen": frozenset({1}), "twice": {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}}
    values["loop"].append(values["loop"])
    Slots().commit(values).save(state)
    pt, safe = state.parent / "out.pt", state.parent / "out.safetensors"

    for file in (pt, safe):
        found = exported(state, "tensors", file)
        assert found.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert (found[name].dtype, found[name].tolist()) == (tensor.dtype, tensor.tolist())
    assert exported(state, "plain", pt) == plain
    assert_same(exported(state, "odd", pt), odd)
    assert_same(exported(state, "one", safe), {"one": torch.ones(2)})
    for keyword, file, words in [
        ("plain", safe, r"plain\.1\.0 is of type NoneType.*Write a \.pt file"),
        ("plain.none", safe, "holds no tensors"),
        ("odd.sparse", safe, "is sparse"),
        ("odd.wide", safe, "has dtype torch.complex128"),
        ("twice", safe, "a name that is taken"),
        ("frozen", pt, "a default torch.load does not read"),
        ("loop", pt, "contains itself"),
        ("tensor", pt, "no keyword tensor. Choose from: tensors, plain"),
        ("odd.dense", pt, "odd has no part dense. Choose from: sparse, wide"),
        ("one", pt.with_suffix(".bin"), r"must end in \.safetensors or \.pt"),
        ("one", state.parent / "missing" / "out.pt", "there is no folder"),
    ]:
        assert_refused(state, keyword, file, words)
    assert_refused(state / "missing", "one", pt, "there is no folder")
    assert_refused(state.parent, "one", pt, "there is no save in")


@pytest.mark.core
def test_the_stored_samples(tmp_path):
    def sample(name):
        return shutil.copytree(SAMPLES / name, tmp_path / name)

    weight = {"weight": torch.arange(6.0).view(3, 2)}
    assert_loads(sample("save-format-1"), "layer", nn.Linear(2, 3, bias=False), weight)
    for name, plain in [
        ("save-format-2", nn.Linear(1, 1, bias=False)),
        ("trainer-format-1", nn.ModuleDict({"line": nn.Linear(3, 1)})),
        ("lightning-format-1", nn.ModuleDict({"line": nn.Linear(3, 1)})),
    ]:
        folder, stock = sample(name), {"model": copy.deepcopy(plain.state_dict())}
        with pytest.warns(UserWarning):
            dcp.load(stock, checkpoint_id=folder / "save-00000001", no_dist=True)
        assert_loads(folder, "model", plain, stock["model"])


@pytest.mark.parametrize("version", [1, 2])
def test_wrappers_go_in_saves_that_do_not_list_them(state, version, monkeypatch, capfd):
    def build(_):
        compiled = torch.compile(DDP(tied()), backend="eager")
        return {"model": DDP(tied()), "compiled": compiled, "owner": Owner(tied())}

    monkeypatch.setattr(wrappers, "layout", lambda *_: None)
    if version == 1:
        monkeypatch.setattr(capture.Capturer, "_modules", lambda *_: {})
        monkeypatch.setattr(saves, "FORMAT", 1)
    save_on_ranks(1, state, build)
    for keyword, plain in (("model", tied()), ("compiled", tied()), ("owner", Owner(tied()))):
        assert_loads(state, keyword, plain, copy.deepcopy(plain.state_dict()))
        is_guess = (version, keyword) == (1, "compiled")
        assert ("taken for a DistributedDataParallel" in capfd.readouterr().err) == is_guess


def two_saves(state):
    """Of the steps 1 and 2. Returns the newer."""
    for step in (1, 2):
        slots = Slots().commit({"step": step, "big": torch.ones(50_000) * step})
        saver.save(slots.contents, state, 0, 1, "job", str(step), keep=2)
    return state / "save-00000002"


def test_the_newest_whole_save_or_a_named_one_is_read(state, capfd):
    newest, file = two_saves(state), state.parent / "out.pt"
    for name, step in (("", 2), ("latest", 2), ("save-00000001", 1)):
        assert exported(state / name, "step", file) == step
    (state / "latest").unlink()
    (state / "latest").write_text("save-00000001\n")
    assert exported(state / "latest", "step", file) == 1
    assert not capfd.readouterr().err

    for damaged in sorted(newest.iterdir()):
        whole = damaged.read_bytes()
        middle = len(whole) // 2
        damaged.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
        assert exported(state, "step", file) == 1
        assert "The older save-00000001 is used" in capfd.readouterr().err
        assert_refused(newest, "big", file, f"is damaged: {damaged.name}")
        damaged.write_bytes(whole)
    for index in state.glob("*/rank-0.json"):
        index.unlink()
    assert_refused(state, "step", file, "rank-0.json is missing. No older save is whole either")


def test_a_save_that_is_pruned_meanwhile_is_not_taken_for_damaged(state, monkeypatch):
    newest, read = two_saves(state), records.Reader.tensor

    def prune_and_read(*arguments):
        drafts.remove_save(newest)
        return read(*arguments)

    monkeypatch.setattr(records.Reader, "tensor", prune_and_read)
    assert_refused(state, "big", state.parent / "out.pt", "was removed while it was being read")


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_a_write_that_fails_or_is_stopped_leaves_the_earlier_file(state, name):
    def without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        assert_refused(state, "big", file, "cannot write .*File too large")

    def stopped():
        os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            command.run(str(state), "big", str(file))

    two_saves(state)
    (file := state.parent / name).write_text("earlier")
    file.chmod(0o600)
    for attempt in (without_room, stopped):
        assert Forked(lambda attempt=attempt: [attempt()]).outcome() == ([None], None)
        assert (sorted(os.listdir(state.parent)), file.read_text()) == ([name, "state"], "earlier")
    command.export(state, "big", file)
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_the_command(tmp_path):
    def export(*words):
        words = [*RANKWATCH, "export", SAMPLES / "save-format-1", *words]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    done, refused = export("layer", "a b.safetensors"), export("model", "out.pt")
    assert (done.returncode, refused.returncode) == (0, 2)
    assert "save-00000001 to a b.safetensors" in done.stderr
    assert refused.stderr.startswith("rankwatch: error: model is not in the save")
    assert os.listdir(tmp_path) == ["a b.safetensors"]
    assert safetensors.load_file(tmp_path / "a b.safetensors")["weight"].sum() == 15
