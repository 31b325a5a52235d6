"""The callbacks for Hugging Face Trainer and Lightning. On two ranks an epoch has three steps."""

import shutil

import pytest
from support.trainers import Trainings, epochs, faults, restarting, resumed_after, watching

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("framework", ["trainer", "lightning"])


@both
def test_restarts_and_preemption_give_the_weights_of_an_undisturbed_run(start, tmp_path, framework):
    mishaps = [
        ["train", 1, 1, "kill"],
        ["train", 3, 0, "raise"],
        ["evaluate", 6, 1, "kill"],
        ["train", 6, 1, "preempt"],
    ]
    jobs = Trainings(start, tmp_path, framework, callback=True, mishaps=mishaps)
    option = {"RANKWATCH_STATE_DIR": f"{tmp_path}/state"}
    first = jobs.run(launcher=restarting(framework), env=option)
    assert faults(first) == [("died", [1]), ("exception", [0]), ("died", [1])]
    assert first.said("preempted: the last commit is saved")
    assert first.results == []

    second = jobs.run(launcher=watching(framework), env=option)
    assert (second.statuses, second.incidents) == ([0], [])
    assert resumed_after(first, second) == [1, 3, 5, 7]
    assert {note["step"] for note in second.notes("train")} == {7, 8}
    assert first.said("warning") + second.said("warning") == []

    expected = jobs.undisturbed()
    assert second.results == expected.results
    assert epochs(first, second) == epochs(expected)
    shutil.rmtree(tmp_path / "state")


@both
def test_slow_saves_are_phases_and_tainted_weights_stay_unsaved(start, tmp_path, framework):
    saving = {
        "trainer": {
            "arguments": {"save_strategy": "steps", "save_steps": 2},
            "save on the way out": True,
        },
        "lightning": {
            "checkpoint": {"every_n_train_steps": 2, "save_on_exception": True, "save_top_k": -1}
        },
    }[framework]
    last_site = {"trainer": "train", "lightning": "backward"}[framework]
    mishaps = [["save", 2, 0, "8"], ["evaluate", 3, 1, "8"], [last_site, 3, 1, "late raise"]]
    jobs = Trainings(start, tmp_path, framework, callback=True, tiny=True, mishaps=mishaps)
    job = jobs.run("--timeout=6s", launcher="exec", **saving)
    job.assert_fault("exception", [1])
    assert [note["tainted"] for note in job.notes("fault")] == [True]
    assert job.said("cut short") or framework == "trainer"
    assert "refuses to write weights" in job.stderr
    saved = [path.name for path in job.folder.glob("out-0/*")]
    assert saved == {"trainer": ["checkpoint-2"], "lightning": ["epoch=0-step=2.ckpt"]}[framework]
    assert not (job.folder / "last").exists()


# On one rank an epoch has five steps.
VARIANTS = {
    "trainer, a stream, two runs": {
        "stream": True,
        "stages": 2,
        "arguments": {"max_steps": 8, "eval_on_start": True},
        "mishaps": [["train", 2, 0, "kill"], ["train", 6, 0, "kill"], ["second", 1, 0, "kill"]],
        "resumed": [2, 6, 8],
    },
    "trainer, workers, its own checkpoints, an early stop": {
        "patience": 1,
        "from checkpoint": True,
        "arguments": {"dataloader_num_workers": 1, "save_strategy": "epoch"},
        "mishaps": [["train", 3, 0, "kill"], ["train", 8, 0, "kill"], ["end", 10, 0, "kill"]],
        "resumed": [3, 8, 10],
    },
    "lightning, a stream, averaged weights, two runs": {
        "package": "pytorch_lightning",
        "stream": True,
        "average": True,
        "stages": 2,
        "mishaps": [["train", 2, 0, "kill"], ["train", 9, 0, "kill"], ["second", 1, 0, "kill"]],
        "resumed": [2, 9, 15],
    },
    "lightning, workers, its own checkpoints, an early stop": {
        "patience": 2,
        "from checkpoint": True,
        "loader": {"num_workers": 1},
        "checkpoint": {"save_last": True},
        "arguments": {"val_check_interval": 4},
        "mishaps": [["train", 3, 0, "kill"], ["train", 6, 0, "kill"], ["end", 7, 0, "kill"]],
        "resumed": [3, 6, 7],
    },
    "lightning, a stateful loader": {
        "stateful": True,
        "mishaps": [["train", 2, 0, "kill"], ["train", 5, 0, "kill"], ["train", 9, 0, "kill"]],
        "resumed": [2, 5, 9],
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_ways_to_train_resume_exactly(start, tmp_path, name):
    framework, recipe = name.split(",")[0], VARIANTS[name]
    jobs = Trainings(start, tmp_path, framework, ranks=1, callback=True, tiny=True, **recipe)
    job, expected = jobs.run("--restarts=3", launcher="exec"), jobs.undisturbed()
    assert (job.statuses, resumed_after(job)) == ([0], recipe["resumed"])
    # A run that had ended gives its result again after a restart.
    assert {repr(result) for result in job.results} == {repr(result) for result in expected.results}
    assert epochs(job) == epochs(expected)
    assert bool(job.said("only a script's first training run")) == ("stages" in recipe)


def test_a_run_that_max_steps_has_ended_goes_on_in_its_epoch_if_it_is_extended(start, tmp_path):
    jobs = Trainings(start, tmp_path, "lightning", ranks=1, callback=True, tiny=True)
    option = f"--state-dir={tmp_path}/state"
    recipe = {"arguments": {"max_steps": 7}, "mishaps": [["end", 7, 0, "kill"]]}
    first = jobs.run(option, "--restarts=1", launcher="exec", **recipe)
    assert (first.statuses, resumed_after(first), len(first.notes("train"))) == ([0], [7], 14)
    assert len(first.notes("epoch")) == 2

    longer = jobs.run(option, launcher="exec", arguments={"max_steps": 12})
    assert (longer.statuses, resumed_after(longer)) == ([0], [7])
    expected = jobs.undisturbed(arguments={"max_steps": 12})
    assert longer.results == expected.results
    assert longer.notes("epoch") == expected.notes("epoch")[1:]


@both
def test_a_save_resumes_on_fewer_ranks_and_not_into_another_run(start, tmp_path, framework):
    workers = {"trainer": {"arguments": {"dataloader_num_workers": 1}}}
    recipe = workers.get(framework, {"loader": {"num_workers": 1}, "own handler": True})
    recipe["mishaps"] = [["train", 3, 1, "preempt group"]]
    jobs = Trainings(start, tmp_path, framework, callback=True, tiny=True, **recipe)
    option = f"--state-dir={tmp_path}/state"
    first = jobs.run(option, launcher="exec")
    assert (first.statuses, first.incidents) == ([143, 143], [])
    assert "Traceback" not in first.stderr
    assert first.noted("own handler") == [1] * (framework == "lightning")

    other = jobs.run(option, launcher="exec", ranks=1, samples=24)
    assert (other.statuses, other.notes("train")) == ([1], [])
    assert "the last commit is from another training run" in other.stderr

    fewer = jobs.run(option, launcher="exec", ranks=1)
    assert (fewer.statuses, resumed_after(fewer)) == ([0], [4])
    # Of the second epoch's ten batches, two on each rank were done.
    assert len(fewer.notes("train")) == 6 + 10
