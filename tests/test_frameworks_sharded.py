"""The callbacks under FSDP2, FSDP1 and DeepSpeed ZeRO.

By default each sharder runs under one of the two trainers. `SHARDED=all` runs all cases, and
`SHARDED=REGEX` those that match.
"""

import importlib.util
import json
import os
import re

import pytest
import torch
from rankwatch._cli.export import export
from rankwatch._state.errors import StateError
from support.jobs import TIMEOUT, eventually, free_port
from support.trainers import Trainings, faults, resumed_after

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["accelerate", "deepspeed", "lightning"])),
        reason="the frameworks are not installed",
    ),
]
BF16 = {"trainer": {"bf16": True}, "lightning": {"precision": "bf16-true"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "trainer fsdp2": {},
    "trainer fsdp1": {},
    "trainer zero1": {},
    "trainer zero2": {"arguments": BF16["trainer"]},
    "trainer zero3": {"arguments": BF16["trainer"]},
    "lightning fsdp2": {},
    "lightning fsdp1": {},
    "lightning zero1": {},
    "lightning zero2": {"arguments": BF16["lightning"]},
    "lightning zero3": {},
    "trainer fsdp1 with flat parameters": {
        "sharding": {"use_orig_params": False, "reshard_after_forward": "shard_grad_op"},
    },
    "lightning fsdp1 in mixed precision": {"arguments": {"precision": "bf16-mixed"}},
    "trainer zero1 with gradients in float32": {
        "arguments": BF16["trainer"],
        "deepspeed": {"data_types": {"grad_accum_dtype": "fp32"}},
    },
    "lightning zero2 with a loss scale": {
        "arguments": {"precision": "16-true"},
        "deepspeed": {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2}},
    },
    "lightning zero3 with offload": {"sharding": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "trainer zero3 on three ranks": {"ranks": 3},
}
USUAL = "^(trainer (fsdp2|zero1)|lightning (fsdp1|zero2))$"
WANTED = os.environ.get("SHARDED", USUAL)
CHOSEN = [name for name in CASES if WANTED == "all" or re.search(WANTED, name)]


class Forked:
    """Jobs that share their imports. Each is known by its folder."""

    def __init__(self, start, folder):
        self._trainings = Trainings(start, folder, "trainer", ranks=1)
        self._folder, self._jobs = folder, []

    def add(self, case, state=None, **more):
        framework, sharder = case.split()[:2]
        folder = self._folder / f"forked{len(self._jobs)}"
        job = {"framework": framework, "sharder": sharder, "ranks": 2, **CASES[case], **more}
        job |= {"folder": str(folder), "port": free_port()}
        self._jobs.append(job | ({"state": str(state), "callback": True} if state else {}))
        return folder

    def run(self):
        job = self._trainings.start(launcher="python", script="forked_jobs", jobs=self._jobs)
        eventually(lambda: None not in job.statuses, "the jobs to end", len(self._jobs) * TIMEOUT)
        eventually(lambda: not job.living(), "the last save")
        assert job.statuses == [0]


def ended(folder):
    """The ranks' statuses, the steps that they have begun, and rankwatch's lines."""
    output, file = (folder / "stderr").read_text(), folder / "notes"
    print(f"--- {folder}\n{output[-3000:]}")
    notes = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    steps = sorted({note["step"] for note in notes if note["event"] == "train"})
    lines = "\n".join(line for line in output.splitlines() if "rankwatch" in line)
    return set(json.loads((folder / "statuses").read_text())), steps, lines


def assert_same(file, expected, but=()):
    found, expected = torch.load(file), torch.load(expected / "weights.pt")
    assert found.keys() == expected.keys()
    differing = [key for key in expected if not torch.equal(found[key], expected[key])]
    assert [key for key in differing if not key.endswith(but)] == []


def test_a_killed_job_resumes_exactly_from_its_save_which_is_exported_whole(
    start, tmp_path, subtests
):
    jobs, added = Forked(start, tmp_path), {}
    for case in CHOSEN:
        state = tmp_path / f"state{len(added)}"
        killed = jobs.add(case, state, mishaps=[["train", 4, 1, "late kill"]])
        added[case] = state, killed, jobs.add(case, state), jobs.add(case)
    jobs.run()
    for case, (state, killed, resumed, plain) in added.items():
        with subtests.test(case):
            assert -9 in ended(killed)[0]
            statuses, steps, lines = ended(resumed)
            # Epochs have five batches, so DeepSpeed's steps part from Lightning's after the first,
            # and no step follows the last batch, which the buffers have counted.
            is_apart = case.startswith("lightning zero")
            assert (statuses, steps[0]) == ({0}, 3 if is_apart else 4)
            assert "warning" not in lines
            assert_same(resumed / "weights.pt", plain)
            export(state, "model", tmp_path / "model.pt")
            assert_same(tmp_path / "model.pt", plain, but="calls" if is_apart else ())
            if "fsdp2" not in case:
                with pytest.raises(StateError, match="differs between the ranks"):
                    export(state, "optimizers.0", tmp_path / "optimizer.pt")


def test_a_warm_restart_is_exact_and_a_save_that_does_not_fit_is_refused(start, tmp_path):
    case, state = "trainer zero3", tmp_path / "state"
    trainings = Trainings(start, tmp_path, "trainer", script="with_sharding", sharder="zero3")
    mishaps = [["train", 1, 1, "late kill"], ["train", 3, 0, "preempt"]]
    options = f"--state-dir={state}", "--restarts=1"
    first = trainings.run(*options, launcher="exec", callback=True, mishaps=mishaps, **CASES[case])
    assert (first.statuses, faults(first)) == ([143, 143], [("died", [1])])
    assert (resumed_after(first), first.said("warning")) == ([1], [])

    jobs = Forked(start, tmp_path)
    refusals = {
        "cannot be resharded for another world size": jobs.add(case, state, ranks=1),
        "partitioned it in another way": jobs.add(case, state, sharding={"sub_group_size": 10**6}),
        "the starting weights differ": jobs.add(case, state, **{"other weights": True}),
    }
    resumed, plain = jobs.add(case, state), jobs.add(case)
    unkept = jobs.add("trainer zero1", tmp_path / "other", sharding={"elastic_checkpoint": True})
    jobs.run()
    for words, folder in refusals.items():
        statuses, steps, lines = ended(folder)
        assert (0 in statuses, steps, words in lines) == (False, [], True)
    assert ended(resumed)[:2] == ({0}, [4, 5, 6, 7, 8])
    assert_same(resumed / "weights.pt", plain)
    statuses, _, lines = ended(unkept)
    assert statuses == {0}
    assert "no commits, because it cannot keep the state of DeepSpeed with elastic" in lines
