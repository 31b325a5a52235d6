"""Keepers that run beside their workers: install(), and `exec -- COMMAND`."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support.jobs import RANKWATCH, eventually, free_port

INSTALLED = "from counting import *\nrankwatch.install()\n"


def sidecar_of(job, rank):
    wanted = f"_RANKWATCH_ADOPT={job.pid('worker', rank)}".encode()
    (pid,) = [
        pid
        for pid in job.living()
        if wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    ]
    return pid


@pytest.mark.core
@pytest.mark.parametrize(
    ("launcher", "before", "after"),
    [
        ("python", "", "rankwatch.install()"),
        pytest.param("torchrun", "rankwatch.install()", "", marks=pytest.mark.slow),
    ],
    ids=["once groups exist", "under torchrun"],
)
def test_install_reaches_groups_and_names_that_are_there(run, launcher, before, after):
    job = run(
        f"""
        from torch import save
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A sidecar cannot hold torchrun back.
        {before}
        init()
        pair = dist.new_group([0, 1], group_desc="pair")
        {after}
        rankwatch.on_fault(lambda fault: note("called"))
        let_others_block()
        with handler():
            dist.all_reduce(ones(), group=pair) if rank == 0 else die()  # waits
        for write in (save, torch.save):
            with contextlib.suppress(rankwatch.Fault):
                write(ones(), folder / "garbage")
        dist.destroy_process_group()
        note("ended")
        """,
        launcher=launcher,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert "SIGKILL" in job.incident["summary"]
    assert "pair" in job.cohort(0)["doing"]
    assert job.own_line(0) == job.line("# waits")
    assert job.noted("called") == job.noted("ended") == [0]
    assert not (job.folder / "garbage").exists()


def test_a_command_with_a_shell_in_between_is_watched(run):
    line = 'RANK=0 "$@" & RANK=1 "$@"; wait; exit 7'
    job = run(
        """
        init()
        with handler():
            dist.all_reduce(ones()) if rank == 0 else time.sleep(600)  # late
        """,
        *["--timeout=3s", "--grace=1s", "--", "sh", "-c", line, "sh", sys.executable],
        launcher=[*RANKWATCH, "exec"],
        env={"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
        ranks=2,
    )
    job.assert_fault("timeout", [1])
    assert job.own_line(1) == job.line("# late")
    assert job.statuses == [7]


@pytest.mark.slow
def test_run_takes_a_program_that_is_not_python(run):
    job = run(
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        init()
        if rank == 1:
            raise ValueError("a bad batch")
        with handler():
            dist.barrier()
        """,
        *["--no-python", "--nproc-per-node=2", "--master-addr=127.0.0.1"],
        *[f"--master-port={free_port()}", "sh", "-c", '"$@"; exit', "sh", sys.executable],
        launcher=[*RANKWATCH, "run"],
        ranks=2,
    )
    job.assert_fault("exception", [1])
    assert job.own_line(1) == job.line("a bad batch")
    assert job.statuses == [1]


@pytest.mark.slow
def test_a_healthy_job_is_untouched(run):
    job = run(
        """
        before = dict(os.environ)
        init()
        rankwatch.install()
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        assert {name for name in os.environ if name not in before} <= {"_RANKWATCH_JOINED"}
        signal.signal(signal.SIGUSR1, lambda *_: note("signalled"))
        os.killpg(0, signal.SIGUSR1)
        loader = torch.utils.data.DataLoader(
            range(3), num_workers=1, worker_init_fn=lambda _: rankwatch.install()
        )
        for number in loader:
            dist.all_reduce(number)
            os.write(1, b"%d" % number * (rank == 0))
        dist.destroy_process_group()
        """,
        prelude=f"import pytest\n{INSTALLED}",
        launcher="python",
        ranks=2,
    )
    job.assert_healthy()
    assert (job.stdout, job.noted("signalled")) == ("024", [0, 1])


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_without_its_sidecar_a_job_goes_on(start, victim):
    job = start(
        """
        def pause(step):
            if step == 3:
                note("paused")
                wait_for("bereft", [0])
            time.sleep(0.5 * rank * (step in (3, 4)))

        count(9, pause)
        dist.destroy_process_group()
        # As on stock PyTorch, a rank that is early could reach the old store just before it closes.
        note("destroyed")
        wait_for("destroyed", [0, 1])
        init(timeout=timedelta(seconds=3))
        with handler():
            dist.barrier() if rank == 0 else wait_for("handled", [0])
        """,
        prelude=INSTALLED,
        launcher="python",
        env={"RANKWATCH_UNREACHABLE": "1s"} if victim else {},
        ranks=2,
    ).wait_for("paused")
    os.kill(sidecar_of(job, victim), signal.SIGKILL)
    eventually(job.said, "the warning")
    with open(job.folder / "notes", "a") as notes:
        notes.write('{"event": "bereft", "rank": 0}\n')
    job.finish()
    assert [note["is_right"] for note in job.notes("done")] == [True, True]
    assert job.statuses == [0, 0]
    assert len(job.said("keeper has died")) == 1
    assert len(job.said("warning")) == 1 + len(job.said("commits are skipped"))
    # A real timeout is still raised: by torch, or by a keeper that is left.
    if victim == 0:
        assert "Timed out" in job.notes("error")[0]["text"]
        assert job.incidents == []
    else:
        job.assert_fault("timeout", [1])
        assert "rank 1 has no keeper" in job.incident["summary"]


@pytest.mark.slow
def test_a_sidecar_that_cannot_start_leaves_the_job_as_it_is(run):
    env = {"RANKWATCH_GRACE": "soon"}
    job = run("count(3)", prelude=INSTALLED, launcher="python", env=env, ranks=2)
    assert (job.statuses, job.noted("done")) == ([0, 0], [0, 1])
    assert job.said("RANKWATCH_GRACE=soon is not valid")
    assert len(job.said("this rank is not watched")) == 2


@pytest.mark.slow
def test_a_preempted_job_saves_and_the_next_resumes(start, tmp_path):
    how = {"prelude": INSTALLED, "launcher": "python", "ranks": 2}
    how["env"] = {"RANKWATCH_STATE_DIR": str(tmp_path / "state"), "RANKWATCH_GRACE": "2m"}
    job = start("count(10**6, pause=0.02)", **how).wait_for("step")
    for pid in job.living():
        os.kill(pid, signal.SIGTERM)
    # A launcher may end the sidecars as soon as a worker has gone.
    eventually(lambda: job.statuses != [None, None], "a worker's end")
    assert list(tmp_path.glob("state/save-*"))
    job.finish()
    assert (job.statuses, job.incidents) == ([143, 143], [])
    assert job.said("the last commit is saved")
    last = max(note["step"] for note in job.notes("step"))

    job = start(f"count({last + 2})", **how)
    eventually(lambda: job.notes("done") and not job.living(), "the sidecars' last save")
    assert [note["step"] for note in job.notes("resumed")] == [last, last]
    assert [note["is_right"] for note in job.notes("done")] == [True, True]
