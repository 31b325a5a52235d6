"""With `--standby script`, the next workers run the script ahead and wait in their State."""

import json
import os
import signal
import subprocess

import pytest
from support import training
from support.jobs import RANKWATCH, eventually, free_port
from support.slots import on_ranks

#: Trains until a file says at which step to stop.
TRAINING = """
import training
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
note("top", attempt=attempt, worker=os.getpid(), group=os.getpgrp())
if (folder / "spoil").exists() and rank == 1:
    (folder / "spoil").unlink()
    raise ValueError("not twice at once")  # spoiled
init(connect=False)
values = training.make("ddp", device)
state = rankwatch.State(**values)
note("resumed", attempt=attempt, worker=os.getpid(), group=os.getpgrp(), step=state.step)
stops = ones(1) * 0
while not stops:
    training.learn(values)
    state.step += 1
    state.commit()
    if state.step == 1 and attempt == 0 and "SPOIL" in os.environ:
        (folder / "spoil").touch()
    if (folder / "full").exists() and attempt == 0:
        raise RuntimeError("CUDA error: out of memory")
    time.sleep(0.05)
    stops += (folder / "stop").exists()
    dist.all_reduce(stops)
note("done", step=state.step, weights=training.fingerprint(state.model))
"""
OPTIONS = ["--standby=script", "--restarts=2"]


def of_attempt(job, event, attempt):
    """Once each rank has one, the newest by rank."""

    def found():
        notes = {note["rank"]: note for note in job.notes(event) if note["attempt"] == attempt}
        return len(notes) == job.ranks and notes

    return eventually(found, f"{event} in attempt {attempt}")


def assert_exact(job, device="cpu", backend="gloo"):
    (job.folder / "stop").touch()
    assert set(job.finish().statuses) == {0}
    done = sorted(job.notes("done"), key=lambda note: note["rank"])

    def undisturbed(_):
        values = training.train(training.make("ddp", device), done[0]["step"])
        return training.fingerprint(values["model"])

    assert [note["weights"] for note in done] == on_ranks(job.ranks, undisturbed, backend)


@pytest.mark.core
@pytest.mark.parametrize("launcher", ["run", pytest.param("exec", marks=pytest.mark.slow)])
def test_the_standbys_take_over_and_the_weights_are_the_same(start, launcher, device="cpu"):
    job = start(TRAINING, *OPTIONS, launcher=launcher, ranks=2)
    eventually(lambda: job.said("standby waits in State(), with "), "a standby")
    for attempt in (0, 1):
        live, ahead = of_attempt(job, "resumed", attempt), of_attempt(job, "top", attempt + 1)
        assert ahead[1]["group"] != live[1]["group"]
        os.kill(live[1]["worker"], signal.SIGKILL)
        resumed = of_attempt(job, "resumed", attempt + 1)
        for rank in range(2):
            assert resumed[rank]["worker"] == ahead[rank]["worker"] and resumed[rank]["step"] > 1
            assert resumed[rank]["group"] == live[rank]["group"]
    assert_exact(job, device, "gloo" if device == "cpu" else "nccl")
    # With no restart left, there is no use for another.
    assert (len(job.notes("top")), job.said("warning")) == (6, [])
    assert [incident["replay"] for incident in job.incidents] == ["passed"] * 2


@pytest.mark.slow
def test_a_standby_that_fails_costs_the_job_nothing(start):
    job = start(TRAINING, *OPTIONS, ranks=2, env={"SPOIL": "1"})
    (warning,) = eventually(lambda: job.said("warning"), "the warning")
    assert (
        f"of rank 1 has failed (ValueError: not twice at once at {job.place('# spoiled')})"
        in warning
    )
    dropped = {note["worker"] for note in job.notes("top") if note["attempt"] == 1}
    eventually(lambda: dropped.isdisjoint(job.living()), "the standbys' end")
    assert job.incidents == []
    os.kill(of_attempt(job, "resumed", 0)[0]["worker"], signal.SIGKILL)
    of_attempt(job, "resumed", 1)
    assert_exact(job)
    assert job.incident["kind"] == "died"


@pytest.mark.slow
def test_status_shows_them_and_an_edited_script_does_not_take_them(start):
    job = start(TRAINING, *OPTIONS, launcher="run", ranks=2)
    ahead = of_attempt(job, "top", 1)
    listed = subprocess.run([*RANKWATCH, "status", "none"], capture_output=True, text=True).stderr
    (name,) = [line.split()[0] for line in listed.splitlines() if str(job.folder) in line]

    def standbys():
        shown = subprocess.run(
            [*RANKWATCH, "status", "--json", name], capture_output=True, check=True
        )
        return json.loads(shown.stdout)["standbys"]

    eventually(lambda: (standbys() or {}).get("ranks") == [0, 1], "both standbys")
    assert standbys()["most"]["host_memory"] > 0
    subprocess.run([*RANKWATCH, "restart", name], check=True)
    resumed = of_attempt(job, "resumed", 1)
    assert all(resumed[rank]["worker"] != ahead[rank]["worker"] for rank in range(2))
    assert_exact(job)
    assert job.said("warning") == []


@pytest.mark.slow
def test_with_no_port_for_their_store_the_job_says_so_and_trains_on(start):
    first = free_port(2)
    job = start(TRAINING, *OPTIONS, f"--ports={first}-{first + 1}", ranks=2)
    (warning,) = eventually(lambda: job.said("warning"), "the warning")
    assert "finds no free port in --ports" in warning
    assert_exact(job)
