"""Commits that count in GPU memory, while the host's copy lags. The real GPU runs these too."""

import json
import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.jobs import eventually
from test_status import name_of, status

PRELUDE = "from lagging import *\nfrom rankwatch import _native\nstate = begin()\n"


def steps(job, event):
    assert all(note["is_whole"] for note in job.notes("resumed"))
    return [note["step"] for note in job.notes(event) if note["rank"] == 0]


def assert_saved(job, step):
    save = max(job.folder.glob("state/save-*"))
    name = "model.module.weight"
    shape = dcp.FileSystemReader(save).read_metadata().state_dict_metadata[name].size
    found = {"step": None, name: torch.empty(shape, dtype=torch.complex64)}
    with pytest.warns(UserWarning):
        dcp.load(found, checkpoint_id=save, no_dist=True)
    assert (found["step"], found[name][0], found[name][-1]) == (step, step, step)


def test_a_kill_and_a_nan_lose_no_commit_and_the_last_one_is_saved(run):
    job = run(
        """
        if attempt in (0, 2):
            train_until_lagging(state)
            note_once_it_counts(state)
            die() if rank == 1 else dist.all_reduce(state.own[:1])
            state.commit()
        if attempt == 1:
            for _ in range(5):
                step(state)
            note_once_it_counts(state)
            step(state, float("nan"))
            step(state)
            step(state)
        """,
        *["--restarts=3", "--state-dir=state"],
        prelude=PRELUDE,
        ranks=2,
    )
    assert (job.statuses, job.said("warning")) == ([0, 0], [])
    assert steps(job, "resumed") == [0, *steps(job, "counted")]
    assert all(note["gpu_slots"] >= 2 for note in job.notes("resumed") if note["attempt"] % 2)
    assert [incident["kind"] for incident in job.incidents] == ["died", "non_finite", "died"]
    assert [incident["commit"] for incident in job.incidents] == steps(job, "counted")
    assert_saved(job, steps(job, "counted")[-1])


def test_a_damaged_gpu_slot_sends_all_ranks_back_to_the_hosts_commit_for_free(run):
    job = run(
        """
        if attempt == 0:
            train_until_lagging(state)
            note_once_it_counts(state)
            if rank == 1:
                damage_gpu_slots()
                die()
        for _ in range(9):
            step(state)
        note("done", step=state.step, slots=_native.gpu_slot_sizes())
        """,
        "--restarts=1",
        prelude=PRELUDE,
        ranks=2,
    )
    assert job.statuses == [0, 0]
    (counted,), last = steps(job, "counted"), [note["step"] for note in job.notes("resumed")[-2:]]
    assert 0 < last[0] == last[1] < counted
    assert "something has written over it" in job.incidents[1]["summary"]
    assert job.said(f"which is {counted - last[0]} behind. This uses no restart")
    assert [note["slots"] for note in job.notes("done")] == [[], []]


def test_status_shows_the_lag_and_a_preemption_loses_nothing(start):
    job = start(
        """
        train_until_lagging(state)
        note("lags")
        while True:
            note("begins", step=state.step + 1)
            step(state)
        """,
        "--state-dir=state",
        prelude=PRELUDE,
        ranks=2,
    )
    name = name_of(job.wait_for("lags"))
    eventually(lambda: json.loads(status(name, "--json").stdout)["host_lag"], "the lag to show")
    assert "Host memory: " in status(name).stdout
    os.kill(job.pid("worker", 1), signal.SIGTERM)
    assert job.finish().statuses == [143, 143]
    assert_saved(job, steps(job, "begins")[-1])


def test_the_gpu_slots_give_way_once_the_host_has_their_commit(run):
    job = run(
        """
        if attempt == 0:
            train_until_lagging(state)
            take_the_room_of_gpu_slots()
            note_once_it_counts(state)
            die()
        train_until_lagging(state)
        note("counted", step=state.step)
        os._exit(0)
        """,
        *["--restarts=1", "--state-dir=state"],
        prelude=PRELUDE,
        ranks=1,
    )
    assert (job.statuses, job.incident["kind"]) == ([0], "died")
    assert steps(job, "resumed") == [0, steps(job, "counted")[0]]
    assert [note["gpu_slots"] for note in job.notes("resumed")] == [0, 0]
    assert_saved(job, steps(job, "counted")[1])
