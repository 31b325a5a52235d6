"""What is frozen, or equal on a host's ranks, is kept once: in memory, and in the saves."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.jobs import eventually

PRELUDE = "from pooled import *\ninit(connect=False)\n"
MB = 10**6


def commit_memory(job):
    """In bytes. Each file counts once, however many processes have it."""
    files = {}
    for pid in {note["keeper"] for note in job.notes("pid")}:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if link.exists() and os.readlink(link).startswith(
                ("/memfd:rankwatch-slot", "/memfd:rankwatch-pool")
            ):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def assert_exact(job):
    assert set(job.statuses) == {0}
    assert [note["is_exact"] for note in job.notes("done")] == [True] * job.ranks


@pytest.mark.core
def test_a_host_keeps_one_copy_of_what_is_frozen_and_three_of_what_is_trained(start):
    """The State has 200 MB that are frozen, and 100 MB that are trained."""
    options = "--restarts=1", "--state-dir=state", "--save-every=1s"
    job = start(
        "compare(200, 50, 6, kill_at=3, pauses=True)", *options, prelude=PRELUDE, launcher="run"
    )
    job.wait_for("paused")
    eventually(lambda: len(list(job.folder.glob("state/save-*"))) > 1, "two saves")
    assert 500 * MB < commit_memory(job) < 550 * MB
    (job.folder / "go on").touch()
    assert_exact(job.finish())
    # An emulated machine is rightly warned that its saves are slow.
    assert (job.incident["kind"], job.said("warning")) == ("died", job.said("a preempted job"))

    saves = sorted(job.folder.glob("state/save-*"))
    sizes = {file.stat().st_ino: file.stat().st_size for save in saves for file in save.iterdir()}
    assert sum(sizes.values()) < (201 + 101 * len(saves)) * MB
    found = {"model": {"module.base.0": torch.empty(50 * MB // 4)}}
    dcp.load(found, checkpoint_id=saves[-1])
    assert torch.equal(found["model"]["module.base.0"], torch.arange(50 * MB // 4).float())


@pytest.mark.parametrize(
    "change",
    ["merge", *(pytest.param(one, marks=pytest.mark.slow) for one in ("average", "own", "flip"))],
)
def test_what_only_seems_frozen_or_equal_is_kept_as_it_is(run, change):
    job = run(
        f"compare(24, 5, 9, {change}, kill_at=6)", "--restarts=2", prelude=PRELUDE, launcher="run"
    )
    assert_exact(job)
    kinds = [incident["kind"] for incident in job.incidents]
    assert kinds == ["diverged"] * (change == "flip") + ["died"]


@pytest.mark.slow
def test_a_new_job_does_not_take_over_a_damaged_file_of_frozen_weights(run, tmp_path):
    options = f"--state-dir={tmp_path / 'state'}", "--save-every=1s"
    assert_exact(run("compare(24, 5, 2)", *options, prelude=PRELUDE, ranks=2))
    script = """
        def damage(state):
            if state.step == 3 and rank == 0:
                with open(next(Path(sys.argv[1]).glob("latest/__0_1.distcp")), "r+b") as file:
                    file.write(b"damage")

        compare(24, 5, 4, damage)
    """
    arguments = [str(tmp_path / "state")]
    assert_exact(run(script, *options, prelude=PRELUDE, ranks=2, arguments=arguments))
    job = run("compare(24, 5, 5)", *options, prelude=PRELUDE, ranks=2)
    assert_exact(job)
    assert ({note["step"] for note in job.notes("resumed")}, job.said("warning")) == ({4}, [])
