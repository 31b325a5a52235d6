"""What reaches --state-dir when a job is preempted or fails, and what a new job makes of it."""

import contextlib
import os
import signal

import pytest
from support.jobs import eventually
from support.saved import saved_step

COUNTING = "from counting import *\n"

WITH_A_LOADER = """
init()
loader = torch.utils.data.DataLoader(range(9999), num_workers=1, multiprocessing_context={method!r})
state = rankwatch.State(step=0, loader=loader)
note("resumed", step=state.step)
# A fork server's other children can still be ended.
helper = torch.multiprocessing.get_context({method!r}).Process(target=time.sleep, args=[600])
if {method!r} == "forkserver" and rank == 0:
    helper.start(), helper.terminate(), helper.join()
try:
    for _ in loader:
        dist.barrier()
        time.sleep(0.02 * rank)
        state.step += 1
        state.commit()
        note("step")
except SystemExit:
    note("stopped", step=state.step)
    raise
"""


def terminate(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


@pytest.mark.parametrize(
    ("launcher", "whom", "method"),
    [
        pytest.param("run", "one rank", "fork", marks=pytest.mark.slow),
        ("exec", "everyone", "fork"),
        pytest.param("run", "the launcher", "fork", marks=pytest.mark.slow),
        pytest.param("run", "everyone", "spawn", marks=pytest.mark.slow),
        pytest.param("exec", "everyone", "forkserver", marks=pytest.mark.slow),
        pytest.param("exec", "one keeper", "fork", marks=pytest.mark.slow),
    ],
)
def test_all_ranks_stop_at_one_commit_and_save_it(start, launcher, whom, method):
    body = WITH_A_LOADER.format(method=method).replace("\n", "\n    ")
    options = ["--state-dir=state", "--restarts=1", *["--max-restarts=1"] * (launcher == "run")]
    job = start(f"if __name__ == '__main__':{body}", *options, launcher=launcher, ranks=2)
    job.wait_for("step")
    terminate(
        {
            "one rank": [job.pid("worker", 1)],
            "one keeper": [job.pid("keeper", 1)],
            "the launcher": [job.processes[0].pid],
            "everyone": job.living(),
        }[whom]
    )
    job.finish()
    assert set(job.statuses) == {143}
    assert [note["step"] for note in job.notes("stopped")] == [saved_step(job.folder / "state")] * 2
    assert (job.incidents, job.noted("resumed")) == ([], [0, 1])
    assert "Traceback" not in job.stderr
    assert not job.said("warning")


def test_a_rank_that_hears_first_does_not_hold_up_the_copies_of_the_others(run):
    """CUDA can hold a rank's copy back until its next collective has ended."""
    job = run(
        """
        from unittest import mock
        from rankwatch import _native
        from rankwatch._state.memory.snapshot import _Slot

        init()
        state, seals = rankwatch.State(step=0), []
        early = mock.patch.object(_native, "is_preempted", lambda: True)
        held_back = mock.patch.object(_Slot, "seal", lambda *given: seals.append(given))
        with early if rank == 0 else held_back:
            state.commit()
        dist.barrier()
        for slot, seal in seals:
            slot.seal(seal)
        state.step = 1
        os.kill(os.getpid(), signal.SIGTERM)
        dist.barrier()
        state.commit()
        """,
        "--state-dir=state",
        ranks=2,
    )
    assert (job.statuses, saved_step(job.folder / "state")) == ([143, 143], 1)
    assert (job.incidents, job.said("warning")) == ([], [])


@pytest.mark.slow
def test_with_no_commit_in_half_the_grace_the_last_good_one_is_saved(start):
    job = start(
        "count(9, lambda step: step == 4 and (note('stuck'), rank and time.sleep(600)))",
        *["--state-dir=state", "--grace=2s"],
        prelude=COUNTING,
        ranks=2,
    )
    terminate(job.wait_for("stuck").living())
    job.finish()
    assert (job.statuses, job.incidents) == ([143, 143], [])
    assert saved_step(job.folder / "state") == 4


@pytest.mark.slow
def test_a_new_job_resumes_from_one_whose_workers_all_died(start, run, tmp_path):
    option = f"--state-dir={tmp_path}/state"
    body = "count(9, lambda step: step == 4 and (note('stuck'), time.sleep(600)))"
    job = start(body, option, prelude=COUNTING, ranks=2).wait_for("stuck")
    for rank in range(2):
        os.kill(job.pid("worker", rank), signal.SIGKILL)
    assert job.finish().incident["culprits"] == [0, 1]

    job = run("count(9)", option, prelude=COUNTING, ranks=2)
    assert [note["step"] for note in job.notes("resumed")] == [4, 4]
    assert [note["is_right"] for note in job.notes("done")] == [True, True]
    assert job.statuses == [0, 0]
    assert saved_step(tmp_path / "state") == 9


@pytest.mark.slow
def test_a_save_in_the_background_stands_when_a_keeper_takes_its_commits_with_it(start):
    options = ["--state-dir=state", "--save-every=1s", "--restarts=1"]
    job = start("count(10**6, pause=0.02)", *options, prelude=COUNTING, ranks=2)
    eventually(lambda: list(job.folder.glob("state/save-*[2-9]")), "a second save")
    os.kill(job.pid("keeper", 1), signal.SIGKILL)
    job.finish()
    assert job.said("the previous save stands")
    assert 0 < saved_step(job.folder / "state") <= max(note["step"] for note in job.notes("step"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ballast", "words"), [(0, "a save took"), (2**26, "would take about")], ids=["timed", "probed"]
)
def test_a_warning_comes_early_if_saves_are_too_slow(start, ballast, words):
    body = f"""
        state = rankwatch.State(ballast=torch.zeros({ballast}))
        state.commit()
        time.sleep(600)
        """
    every = "never" if ballast else "1s"
    job = start(body, "--state-dir=state", f"--save-every={every}", "--grace=2ms", ranks=1)
    eventually(lambda: job.said(words), "the warning")
    assert job.statuses == [None]


@pytest.mark.slow
def test_a_preempted_job_that_cannot_save_says_so(start):
    body = "count(10**6, lambda step: step + rank or put_a_file_in_place_of(folder / 'state'))"
    job = start(body, "--state-dir=state", prelude=COUNTING, ranks=2).wait_for("step")
    terminate([job.pid("worker", 0)])
    assert job.finish().statuses == [1, 1]
    assert job.said("the state was not saved")


@pytest.mark.slow
def test_ranks_that_do_not_share_the_state_folder_are_refused(run, tmp_path):
    run("count(2)", f"--state-dir={tmp_path}/0", prelude=COUNTING, ranks=2)
    prefix = ["sh", "-c", f'RANKWATCH_STATE_DIR={tmp_path}/$RANK exec "$@"', "sh"]
    job = run("count(9)", prelude=COUNTING, ranks=2, prefix=prefix)
    assert "resumed from different saves" in job.incident["summary"]
    assert saved_step(tmp_path / "0") == 2


@pytest.mark.parametrize(
    ("options", "setup", "status"),
    [
        ([], "", -signal.SIGTERM),
        (["--state-dir=state"], "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))", 0),
    ],
)
def test_sigterm_is_otherwise_untouched(run, options, setup, status):
    body = f"{setup}\ncount(9, lambda step: step == 4 and die(signal.SIGTERM))"
    job = run(body, *options, prelude=COUNTING, ranks=1)
    assert job.statuses == [status]
    assert len(job.notes("step")) == 4
