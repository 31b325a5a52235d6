"""The callbacks on real NCCL. The model is a tiny one, so that no model hub is needed."""

import importlib.util
import itertools

import pytest
import torch
from support.trainers import Trainings, epochs, faults, resumed_after

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_restarts_give_the_weights_of_an_undisturbed_run(start, tmp_path, framework):
    jobs = Trainings(start, tmp_path, framework, "nccl", tiny=True)
    expected = jobs.start(launcher="exec")
    mishaps = [["train", 2, 1, "late poison"], ["train", 4, 0, "late kill"]]
    job = jobs.run("--restarts=2", launcher="exec", callback=True, mishaps=mishaps)
    assert (job.statuses, faults(job)) == ([0, 0], [("cuda_error", [1]), ("died", [0])])
    assert (resumed_after(job), job.said("warning")) == ([2, 4], [])
    expected.finish().assert_healthy()
    assert job.results == expected.results != []
    assert epochs(job) == epochs(expected)


@pytest.mark.parametrize(
    ("framework", "sharder"),
    [
        *itertools.product(["trainer", "lightning"], ["fsdp1", "fsdp2"]),
        ("trainer", "zero3"),
        ("lightning", "zero2"),
    ],
)
def test_a_sharded_model_resumes_exactly(start, tmp_path, framework, sharder):
    if sharder.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed")
    jobs = Trainings(start, tmp_path, framework, "nccl", script="with_sharding", sharder=sharder)
    expected = jobs.start(launcher="exec")
    # After the first epoch, DeepSpeed's steps part from Lightning's.
    step = 2 if sharder == "zero2" else 4
    mishaps = [["train", step, 0, "late kill"]]
    job = jobs.run("--restarts=1", launcher="exec", callback=True, mishaps=mishaps)
    assert (job.statuses, faults(job)) == ([0, 0], [("died", [0])])
    assert (resumed_after(job), job.said("warning")) == ([step], [])
    assert expected.finish().statuses == [0, 0]
    weights = [torch.load(one.folder / "weights.pt") for one in (job, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
