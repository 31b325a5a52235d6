"""A commit whose trained numbers have gone bad never counts."""

import pytest
import torch
from rankwatch._state.adapters import trained
from support import non_finite
from support.slots import on_ranks


@pytest.mark.parametrize("case", non_finite.CASES)
def test_only_what_was_finite_and_is_trained_counts(case):
    on_ranks(1, lambda _: case("cpu"))


def test_each_rank_checks_its_own_shards():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def main(_):
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        model, plain = fully_shard(torch.nn.Linear(4, 4), mesh=mesh), torch.nn.Linear(4, 4)
        adam = torch.optim.Adam(model.parameters())
        zero = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam)
        values = {"model": model, "adam": adam, "plain": plain, "zero": zero}
        slots = non_finite.Checked(values)
        non_finite.step(model, adam)
        non_finite.step(plain, zero)
        slots.assert_refuses("model.weight", model.weight)
        slots.assert_refuses("adam.state.1.exp_avg", adam.state[model.bias]["exp_avg"])
        (own,) = zero.optim.state.values()
        slots.assert_refuses("zero.state.0.exp_avg_sq", own["exp_avg_sq"])
        return [one.name for one in trained.find(values)[0] if not one.sharded]

    assert on_ranks(2, main) == [["plain.weight", "plain.bias"]] * 2


@pytest.mark.slow
def test_a_restart_goes_back_to_the_last_good_commit(run):
    job = run(non_finite.TRAINING, "--restarts=2", launcher="run", ranks=2)
    non_finite.assert_rolled_back(job)
    assert len(job.notes("done")) == 2


@pytest.mark.slow
def test_the_save_holds_the_last_good_commit(run, tmp_path):
    from torch.distributed import checkpoint

    job = run(non_finite.TRAINING, f"--state-dir={tmp_path / 'saves'}", launcher="run", ranks=2)
    assert (job.incident["kind"], job.noted("done")) == ("non_finite", [])
    saved = {"model": {"module.weight": torch.zeros(1, 2)}, "step": 0}
    checkpoint.load(saved, checkpoint_id=max((tmp_path / "saves").glob("save-*")), no_dist=True)
    assert saved["step"] == 2 and saved["model"]["module.weight"].isfinite().all()


@pytest.mark.slow
def test_a_job_that_is_only_observed_goes_on(run):
    job = run(non_finite.TRAINING, "--policy=observe", launcher="run", ranks=2)
    assert (job.incident["kind"], job.noted("done")) == ("non_finite", [0, 1])
