"""A new job that was set up otherwise than the job of the save."""

import atexit
import shutil
from types import SimpleNamespace

import pytest
import torch
from rankwatch._state.compare import weights
from rankwatch._state.disk import saver
from rankwatch._state.errors import StateError
from rankwatch._state.start import Start
from support.slots import Slots, forked, on_ranks
from test_saves import SAMPLE, sample_values
from torch.optim import lr_scheduler as lr

SCHEDULERS = {
    "step": lambda opt, steps, knob: lr.StepLR(opt, 2, knob),
    "cosine": lambda opt, steps, knob: lr.CosineAnnealingLR(opt, steps, knob / 100),
    "one cycle": lambda opt, steps, knob: lr.OneCycleLR(
        opt, opt.defaults["lr"], steps, pct_start=knob
    ),
    "lambda": lambda opt, steps, knob: lr.LambdaLR(opt, lambda step: 1 - knob * step / steps),
    "warm-up, then cosine": lambda opt, steps, knob: lr.SequentialLR(
        opt,
        [lr.LinearLR(opt, knob, total_iters=steps // 10), lr.CosineAnnealingLR(opt, steps)],
        [steps // 10],
    ),
}


def build(schedule="cosine", rate=0.1, decay=0.0, steps=20, knob=0.5, **more):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    groups = [{"params": [model.weight], "weight_decay": decay}, {"params": [model.bias]}]
    optimizer = torch.optim.AdamW(groups, rate)
    scheduler = SCHEDULERS[schedule](optimizer, steps, knob)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0, **more}


def rates(values, steps):
    seen = []
    for _ in range(steps):
        seen.append([group["lr"] for group in values["optimizer"].param_groups])
        values["model"](torch.ones(8)).sum().backward()
        values["optimizer"].step()
        values["optimizer"].zero_grad()
        values["scheduler"].step()
        values["step"] += 1
    return seen


def begin(folder, values, anyway=False):
    origin = Start(values, SimpleNamespace(state_dir=folder, resume_anyway=anyway), None)
    if origin._doubt:
        atexit.unregister(origin._doubt[0]._at_exit)
    return origin


def job(folder, values, steps=5, rank=0, size=1):
    origin = begin(folder, values)
    slots = Slots(origin=origin.name)
    for _ in range(steps):
        rates(values, 1)
        slots.writer.write(slots.writer.capture(values, origin.notes()), 0, 1)
    saver.save(slots.contents, folder, rank, size, "job", str(values["step"]))


@pytest.mark.parametrize("schedule", SCHEDULERS)
@forked
def test_other_settings_are_refused_or_win(schedule, tmp_path, capfd):
    job(tmp_path, build(schedule))
    begin(tmp_path, values := build(schedule))
    assert rates(values, 5) == rates(build(schedule), 10)[5:]
    assert "warning" not in capfd.readouterr().err

    for change, words in [
        ({"rate": 0.2}, r"optimizer.group 0.lr was 0\.\d+ and is 0\.\d+"),
        ({"decay": 0.3}, "settings: optimizer.group 0.weight_decay was 0.0 and is 0.3. "),
        ({"knob": 0.25}, r"scheduler\..* was .* and is "),
        ({"knob": 0.25, "steps": 40}, r"scheduler\..* was .* and is "),
    ]:
        with pytest.raises(StateError, match=f"{words}.*--resume-anyway"):
            begin(tmp_path, values := build(schedule, **change))
        assert values["step"] == 0
        begin(tmp_path, values, anyway=True)
        assert values["optimizer"].param_groups[0]["weight_decay"] == change.get("decay", 0)
        assert rates(values, 5) == rates(build(schedule, **change), 10)[5:]

    capfd.readouterr()
    begin(tmp_path, values := build(schedule, steps=60))
    assert rates(values, 30) == rates(build(schedule, steps=60), 35)[5:]
    assert ("this job's win" in capfd.readouterr().err) == (schedule != "step")


def test_a_rate_may_follow_the_world_size(tmp_path, capfd):
    def alone(rank):
        with pytest.raises(StateError, match=r"lr was 0\.2 and is 0\.07"):
            begin(tmp_path, build("step", rate=0.07))
        begin(tmp_path, values := build("step", rate=0.1))
        assert rates(values, 1) == [[0.025, 0.025]]

    on_ranks(2, lambda rank: job(tmp_path, build("step", rate=0.2), rank=rank, size=2))
    on_ranks(1, alone)
    assert "lr was 0.2 and is 0.1" in capfd.readouterr().err


@forked
def test_a_checkpoint_of_the_scripts_own_is_no_other_setting(tmp_path, capfd):
    job(tmp_path, build())
    rates(values := build(), 3)
    begin(tmp_path, values)
    assert (values["step"], "warning" in capfd.readouterr().err) == (5, False)
    rates(values := build(rate=0.3), 3)
    with pytest.raises(StateError, match=r"lr was 0\.1 and is 0\.3"):
        begin(tmp_path, values)


@forked
def test_a_resume_says_what_it_overrides(tmp_path, capfd):
    job(tmp_path, build(config={"clip": 1.0, "api_key": "hush"}))
    job(tmp_path, build(config={"clip": 1.0, "api_key": "hush"}), steps=2)
    capfd.readouterr()
    begin(tmp_path, values := build(config={"clip": 2.0, "api_key": "other"}))
    said = capfd.readouterr().err
    assert values["config"]["clip"] == 1
    assert " s old, after 7 commits. It sets step from 0 to 7, config.clip from 2.0 to 1.0" in said
    assert "hush" not in said

    begin(tmp_path, values := build(config={"clip": 2.0, "api_key": "hush"}, step=1), anyway=True)
    assert (values["config"]["clip"], values["step"]) == (2, 7)


def test_an_early_save_only_warns(tmp_path, capfd):
    def main(rank):
        begin(tmp_path / "state", values := sample_values(rank))
        assert values["step"] == 7

    shutil.copytree(SAMPLE, tmp_path / "state")
    on_ranks(2, main)
    assert "too old to hold its job's settings" in capfd.readouterr().err


@forked
def test_other_weights_are_told_from_another_draw():
    def prints(change=lambda model: None):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(9, 30))
        with torch.no_grad():
            change(model)
        return weights.take(weights.find({"model": model}, []))

    torch.manual_seed(0)
    first = prints()
    assert {weights.compare(first, prints())[0] for _ in range(200)} == {weights.Likeness.REDRAWN}
    for change, likeness in [
        (lambda model: None, "SAME"),
        (lambda model: model[0].weight.fill_(42), "OTHER"),
        (lambda model: model[1].weight.normal_(0, 5), "OTHER"),
        (lambda model: model[1].weight.mul_(1.01), "OTHER"),
        (lambda model: model[1].weight[0, 1].add_(1), "REDRAWN"),
    ]:
        torch.manual_seed(0)
        assert weights.compare(first, prints(change))[0].name == likeness


FINISHING = """
import os
model = torch.nn.Linear(4, 4)
if "PRETRAINED" in os.environ:
    torch.nn.init.constant_(model.weight, 42)
config = {"steps": int(os.environ.get("STEPS", 3)), "run_id": os.urandom(4).hex()}
state = rankwatch.State(model=model, config=config, step=0)
while state.step < config["steps"]:
    state.step += 1
    state.commit()
print("ends at", state.step)
"""


@pytest.mark.slow
def test_a_finished_run_is_no_result_of_another_job(run, tmp_path):
    def again(*options, **env):
        return run(FINISHING, f"--state-dir={tmp_path}/state", *options, ranks=1, env=env)

    # The weights are drawn without a seed, and that alone is no other job.
    assert [again().statuses for _ in range(2)] == [[0], [0]]
    other = again("--restarts=1", PRETRAINED="1", STEPS="6")
    assert other.statuses == [1]
    assert other.said("starting weights differ, first in model.weight, config.steps was 3 and is 6")
    longer = again("--resume-anyway", STEPS="6")
    assert (longer.statuses, "ends at 6" in longer.stdout) == ([0], True)
