"""One job at a time has a state folder. The lease's rules are tested in the keeper's crate."""

import os
import signal

import pytest
from support.jobs import eventually
from support.saved import saved_step

COUNTING = "from counting import *\n"
STUCK = "count(9, lambda step: step == 4 and (note('stuck'), time.sleep(600)))"


def test_a_second_job_is_refused_until_the_first_is_dead(start, run, tmp_path):
    option, leases = f"--state-dir={tmp_path}/state", tmp_path / "state/.lock"
    bare = {"prelude": "", "ranks": 2}
    first = start("import time; print('up', flush=True); time.sleep(600)", option, **bare)
    eventually(lambda: first.stdout.count("up") == 2, "the first job")

    second = run("print('up')", option, **bare)
    assert (second.statuses, second.stdout) == ([2, 2], "")
    assert second.said(f"is in use by another job (process {first.processes[0].pid} on ")

    for pid in first.living():
        os.kill(pid, signal.SIGKILL)
    first.finish()
    assert list(leases.iterdir())
    third = run("print('up')", option, **bare)
    assert (third.statuses, third.stdout.count("up")) == ([0, 0], 2)
    assert not third.said("waiting")
    assert not leases.exists()


@pytest.mark.slow
def test_a_sidecars_job_is_refused_or_waits_for_the_last_save(start, tmp_path):
    how = {"prelude": f"{COUNTING}rankwatch.install()\n", "launcher": "python", "ranks": 1}
    how["env"] = {"RANKWATCH_STATE_DIR": str(tmp_path / "state")}
    first = start(STUCK, **how)
    successor = start("wait_for('go', [0]); count(6)", **how)
    first.wait_for("stuck")
    second = start("count(2)", **how).finish()
    assert (second.statuses, second.noted("resumed")) == ([1], [])
    assert "is in use by another job" in second.stderr

    # As torchrun does, which starts the next attempt while the sidecars are still saving.
    os.kill(first.pid("worker", 0), signal.SIGKILL)
    (successor.folder / "notes").write_text('{"event": "go", "rank": 0}\n')
    assert successor.finish().statuses == [0]
    assert [note["step"] for note in successor.notes("resumed")] == [4]
    assert saved_step(tmp_path / "state") == 6
