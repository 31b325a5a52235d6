"""Saves on disk: stock torch reads them, and a job of any size resumes from them."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from rankwatch._state.disk import restore
from rankwatch._state.errors import StateError
from support.slots import Slots, assert_same, on_ranks
from support.training import Net, fingerprint, make, train
from test_snapshot import Pair, Progress, Stage
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLE = Path(__file__).parent / "samples" / "save-format-1"


def whole(values):
    """The parameters and the optimizer's state, gathered from all ranks."""
    model, optimizer = values["model"], values["optimizer"]
    parts = [
        [parameter.detach() for parameter in model.parameters()],
        optimizer.state_dict()["state"],
    ]
    return tree_map_only(DTensor, DTensor.full_tensor, parts)


def as_bytes(tensors):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().tobytes(), tensors)


def stock_read(folder, tmp_path):
    dcp_to_torch_save(folder / "latest", tmp_path / "whole.pt")
    return torch.load(tmp_path / "whole.pt", weights_only=False)


def test_no_save_means_a_fresh_start(tmp_path):
    (tmp_path / "notes.txt").touch()
    for folder in (tmp_path, tmp_path / "not" / "made"):
        assert restore.restore(folder, values := {"step": 0}, 0, 1) == ""
        assert values == {"step": 0}
        assert 0 < restore.seconds_to_save(folder, 1 << 20) < 100
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.core
def test_plain_values_reach_both_readers(tmp_path):
    values = {
        "step": 3,
        "progress": Progress(0.5, [torch.ones(2)]),
        "stage": Stage.DECAY,
        "pair": Pair(torch.ones(2), {"a"}),
        "tensors": [torch.ones(2, 3).T, torch.ones(0), torch.ones((), dtype=torch.bfloat16)],
        "nested": {"inner": {"rate": 0.1, "steps": [1, 2]}},
    }
    Slots().commit(values).save(tmp_path / "state")
    restore.restore(tmp_path / "state", found := dict.fromkeys(values), 0, 1)
    for read in (found, stock_read(tmp_path / "state", tmp_path)):
        assert_same(vars(read["progress"]), vars(values["progress"]))
        for name in values.keys() - {"progress"}:
            assert_same(read[name], values[name])


@pytest.mark.parametrize("how", ["ddp", pytest.param("fsdp", marks=pytest.mark.core)])
def test_a_save_resumes_exactly_or_resharded(how, tmp_path, capfd):
    folder = tmp_path / "state"

    def build(rank):
        loader = StatefulDataLoader(range(9), shuffle=True)
        return make(how) | {"loader": loader, "own": 10 * rank, "metrics": {"best": 0, "mine": 0}}

    def first(rank):
        values = train(build(rank), 2)
        values["own"] += 1
        values["metrics"].update(best=7, mine=rank + 1)
        Slots().commit(values).save(folder)
        saved, expected = as_bytes(whole(values)), fingerprint(train(values, 2)["model"])

        values = build(rank)
        assert restore.restore(folder, values, rank, 3) == "job/1"
        assert (values["own"], values["metrics"]["mine"]) == (10 * rank + 1, rank + 1)
        assert fingerprint(train(values, 2)["model"]) == expected
        return saved

    def resized(rank):
        values = build(rank)
        assert restore.restore(folder, values, rank, size) == "job/1"
        assert (values["step"], values["scheduler"].last_epoch) == (2, 2)
        assert (values["own"], values["metrics"]) == (10 * rank, {"best": 7, "mine": 0})
        assert as_bytes(whole(values)) == saved
        train(values, 1)

        values = train(build(rank), 1)
        stock = {name: values[name].state_dict() for name in ("model", "optimizer")} | {"step": 0}
        dcp.load(stock, checkpoint_id=folder / "save-00000001")
        assert (as_bytes(whole(values)), stock["step"]) == (saved, 2)

    saved = on_ranks(3, first)[0]
    assert "rankwatch" not in capfd.readouterr().err
    for size in (2, 4):
        on_ranks(size, resized)
        (warning,) = [line for line in capfd.readouterr().err.splitlines() if "rankwatch" in line]
        assert f"is from 3 ranks, and this job has {size}" in warning
        assert warning.endswith("afresh: loader, own, metrics.mine, the random generators.")

    read = stock_read(folder, tmp_path)
    assert (read["own"], read["_rank2"]["own"]) == (1, 21)
    assert (
        read["model"][f"{'module.' * (how == 'ddp')}last.weight"].numpy().tobytes() == saved[0][0]
    )
    # What the ranks have in common is written once.
    sizes = [(folder / f"save-00000001/__{rank}_0.distcp").stat().st_size for rank in range(3)]
    assert how != "ddp" or sizes[1] < sizes[0] / 3


@pytest.mark.slow
def test_shards_move_between_meshes_and_into_a_plain_model(tmp_path):
    def main(rank):
        Slots().commit(values := train(make("hsdp"), 1)).save(tmp_path)
        restore.restore(tmp_path, flat := make("fsdp"), rank, 4)
        assert as_bytes(whole(flat)) == as_bytes(whole(values))
        return as_bytes(whole(values))

    saved = on_ranks(4, main)[0]
    restore.restore(tmp_path, plain := make(), 0, 1)
    assert as_bytes(whole(plain)) == saved


def test_weights_that_differ_by_rank_are_not_resharded(tmp_path):
    def main(rank):
        torch.manual_seed(rank)
        Slots().commit({"stage": Net()}).save(tmp_path)

    on_ranks(2, main)
    with pytest.raises(StateError, match=r"stage\.first\.bias differed between its ranks"):
        restore.restore(tmp_path, {"stage": Net()}, 0, 1)


def sample_values(rank):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    layer = torch.distributed.fsdp.fully_shard(torch.nn.Linear(2, 3, bias=False), mesh=mesh)
    return {"layer": layer, "step": 0, "own": None, "scale": torch.nn.Parameter(torch.zeros(()))}


def test_a_save_names_no_module_that_may_move(tmp_path):
    model = torch.nn.Linear(2, 2)
    values = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "bias": model.bias}
    Slots().commit(values).save(tmp_path)
    written = b"".join(file.read_bytes() for file in (tmp_path / "latest").iterdir())
    assert set(re.findall(rb"rankwatch\._[a-z_.]+", written)) == {b"rankwatch._format"}


@pytest.mark.core
def test_format_1_is_still_read(tmp_path):
    def main(rank):
        assert restore.restore(tmp_path / "state", values := sample_values(rank), rank, 2)
        assert values["layer"].weight.full_tensor().tolist() == [[0, 1], [2, 3], [4, 5]]
        assert (values["step"], values["own"], values["scale"].item()) == (7, f"rank {rank}", 0.5)
        assert torch.initial_seed() == 100 + rank

    shutil.copytree(SAMPLE, tmp_path / "state")
    on_ranks(2, main)


#: The sample of format 2 was written by this script with STOP=5, in mid-epoch and with gradients
#: pending.
SAMPLE_SCRIPT = """
    init()
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    loader = torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1), shuffle=True)
    state = rankwatch.State(model=model, optimizer=optimizer, loader=loader, seen=[])
    note("began", seen=len(state.seen))
    for batch in loader:
        model(batch).sum().backward()
        state.seen.append(batch.item())
        if len(state.seen) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        state.commit()
        if str(len(state.seen)) == os.environ.get("STOP"):
            os._exit(1)
    note("ended", seen=state.seen, weight=model.weight.item())
"""


@pytest.mark.core
def test_format_2_is_still_read(run, tmp_path):
    shutil.copytree(SAMPLE.with_name("save-format-2"), tmp_path / "state")
    resumed = run(SAMPLE_SCRIPT, f"--state-dir={tmp_path / 'state'}", ranks=1)
    assert resumed.statuses == [0]
    assert resumed.notes("began")[0]["seen"] == 5
    (ended,) = resumed.notes("ended")
    assert sorted(ended["seen"]) == list(range(8))
    weight = momentum = 0
    for first, second in zip(ended["seen"][::2], ended["seen"][1::2], strict=True):
        momentum = momentum / 2 + first + second
        weight -= momentum
    assert ended["weight"] == weight


#: The sample of format 3 was written by this script with STOP=2. Its frozen weights have a file of
#: their own.
FROZEN_SCRIPT = """
    init()
    model = torch.nn.Linear(1024, 1024)
    torch.nn.init.constant_(model.weight.requires_grad_(False), 0.5)
    torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD([model.bias], lr=1, momentum=0.5)
    state = rankwatch.State(model=model, optimizer=optimizer, step=0)
    note("began", step=state.step)
    while state.step < 3:
        optimizer.zero_grad()
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        state.step += 1
        state.commit()
        if str(state.step) == os.environ.get("STOP"):
            os._exit(1)
    note("ended", outputs=model(torch.ones(1024)).unique().tolist())
"""


@pytest.mark.core
def test_format_3_is_still_read(run, tmp_path):
    shutil.unpack_archive(SAMPLE.with_name("save-format-3.zip"), tmp_path / "state")
    assert len(list(tmp_path.glob("state/save-*/__0_1.distcp"))) == 1
    resumed = run(FROZEN_SCRIPT, f"--state-dir={tmp_path / 'state'}", ranks=1)
    assert (resumed.statuses, resumed.notes("began")[0]["step"]) == ([0], 2)
    assert resumed.notes("ended")[0]["outputs"] == [512 - 1 - 1.5 - 1.75]
