"""Each kind of failure reaches the other ranks, and is reported once."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.jobs import eventually

WAIT = """
    init()
    let_others_block()
    if rank == 1:
        {failure}  # culprit
    with handler():
        dist.all_reduce(ones())  # waiting
"""


@pytest.mark.core
def test_an_exception_reaches_every_rank_with_its_traceback_and_no_other(run):
    job = run(
        WAIT.format(failure="raise ValueError('out of memory, says rank one')"), launcher="run"
    )
    job.assert_fault("exception", [1])
    assert job.statuses == [1]
    assert job.place("# culprit") in job.incident["summary"]
    assert "ValueError: out of memory" in job.incident["summary"]
    assert job.cohort(0)["ranks"] == [0, 2]
    assert job.cohort(0)["doing"] == "waiting in all_reduce #2"
    assert (job.own_line(0), job.own_line(1)) == (job.line("# waiting"), job.line("# culprit"))
    assert job.stderr.count("Traceback") == 1
    for fault in job.notes("fault"):
        assert (fault["culprits"], fault["tainted"]) == ([1], True)
        assert "memory" not in fault["text"]


@pytest.mark.core
@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ("die()", -9, "killed by SIGKILL"),
        pytest.param(
            "import ctypes; ctypes.string_at(1)", -11, "killed by SIGSEGV", marks=pytest.mark.slow
        ),
        pytest.param("os._exit(3)", 3, "exited with status 3", marks=pytest.mark.slow),
        ("sys.exit(4)", 4, "exited with status 4"),
    ],
)
def test_a_death_is_reported_with_its_signal_or_status(run, failure, status, words):
    job = run(WAIT.format(failure=failure))
    job.assert_fault("died", [1])
    assert job.statuses == [1, status, 1]
    assert words in job.incident["summary"]
    assert "OOM" not in job.incident["summary"]
    if status == -11:
        assert job.own_line(1) == job.line("# culprit")


def test_the_loss_of_rank_0_and_its_store_is_survived(run):
    job = run(
        WAIT.format(failure="die()")
        .replace("rank == 1", "rank == 0")
        .replace("block()", "block(0)")
    )
    job.assert_fault("died", [0])


@pytest.fixture
def small_cgroup():
    """A memory cgroup below this process's own, with a limit of 200 MB."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {kind: path for _, kind, path in entries}
    root, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup/{root}/{own.get(root)}/rankwatch-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("the memory controller is not delegated")
        (group / limit).write_text(str(200 << 20))
        yield group
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
        group.rmdir()


def test_the_oom_killer_is_named(small_cgroup, run):
    procs = str(small_cgroup / "cgroup.procs")
    failure = f"Path({procs!r}).write_text('0'); time.sleep(1.5); torch.ones(1 << 28)"
    job = run(WAIT.format(failure=failure), ranks=2)
    job.assert_fault("died", [1])
    assert "OOM killer" in job.incident["summary"]


@pytest.mark.parametrize("before", ["pass", "dist.all_reduce(ones(), group=pair, async_op=True)"])
@pytest.mark.slow
def test_destroy_in_a_finally_block_does_not_hide_the_error(run, before):
    job = run(
        f"""
        init()
        pair = dist.new_group([0, 1])
        let_others_block()
        try:
            if rank == 1:
                {before}
                raise KeyError("the real error")  # culprit
            with handler():
                dist.all_reduce(ones())
        finally:
            dist.destroy_process_group()
            time.sleep(1)
        """
    )
    job.assert_fault("exception", [1])
    assert "the real error" in job.incident["summary"]
    assert job.own_line(1) == job.line("# culprit")
    assert job.statuses == [1, 1, 1]


@pytest.mark.parametrize("argument", ["'the loss is NaN'", "ArithmeticError('the loss is NaN')"])
def test_notify_declares_a_fault(run, argument):
    job = run(WAIT.format(failure=f"rankwatch.notify({argument})"))
    job.assert_fault("declared", [1], heard_by=[0, 1, 2])
    assert "the loss is NaN" in job.incident["summary"]
    assert job.statuses == [1, 1, 1]


@pytest.mark.core
@pytest.mark.parametrize(
    "how",
    [
        "sys.exit(0)",
        pytest.param("os._exit(0)", marks=pytest.mark.slow),
        "dist.destroy_process_group(); wait_for('handled', [0, 2]); sys.exit()",
    ],
)
def test_a_rank_that_leaves_while_it_is_needed_is_named(run, how):
    job = run(WAIT.format(failure=how))
    job.assert_fault("left", [1])
    assert "rank 1: 1; ranks 0, 2: 2" in job.incident["summary"]
    assert job.statuses == [1, 1, 1]


def test_a_stopped_worker_is_unresponsive_and_is_seen_from_outside(run):
    job = run(WAIT.format(failure="os.kill(os.getpid(), signal.SIGSTOP)"), "--unresponsive=2s")
    job.assert_fault("unresponsive", [1])
    assert job.own_line(1) == job.line("# culprit")
    assert job.statuses == [1, 1, 1]


def test_a_broken_connection_between_living_ranks_is_a_comm_error(run):
    job = run(
        """
        import socket

        def sockets():
            return {int(file.name) for file in Path("/proc/self/fd").iterdir() if file.is_socket()}

        init()
        before = sockets()
        group = dist.new_group()
        dist.barrier(group)
        let_others_block()
        if rank == 1:
            for descriptor in sockets() - before:
                link = socket.socket(fileno=os.dup(descriptor))
                if not link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    link.shutdown(socket.SHUT_RDWR)
            wait_for("handled", [0])
        with handler():
            dist.all_reduce(ones(), group=group)
        """,
        ranks=2,
    )
    job.assert_fault("comm_error", [0, 1], heard_by=[0, 1])


@pytest.mark.slow
def test_ranks_that_fail_together_share_one_incident(run):
    job = run("init()\nif rank: raise ValueError(rank)\ntime.sleep(1)")
    assert (job.incident["kind"], job.incident["culprits"]) == ("exception", [1, 2])
    assert len(job.said("exception: ")) == 1


def test_ranks_that_fail_before_they_meet_share_one_incident(run):
    job = run("import no_such_module", launcher="run", prelude="")
    assert job.incident["kind"] == "exception"
    assert "no_such_module" in job.incident["summary"]
    assert len(job.said("exception: ")) == 1
    assert job.statuses == [1]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_keeper_takes_its_worker_along(start, victim):
    job = start(
        f"""
        init()
        note("ready")
        if rank == {victim}:
            os.fork()
            time.sleep(600)
        with handler():
            dist.all_reduce(ones())
        """
    ).wait_for("ready")
    eventually(lambda: len(job.living()) == 10, "the fork")
    job.processes[victim].send_signal(signal.SIGKILL)
    job.finish().assert_fault("died", [victim])


@pytest.mark.slow
def test_a_dead_ranks_data_loader_workers_do_not_live_on(run):
    job = run(
        """
        class Stubborn(torch.utils.data.Dataset):
            def __len__(self):
                return 100

            def __getitem__(self, index):
                if index:
                    os.setsid()
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    time.sleep(600)
                return index

        init()
        if rank == 1:
            batches = iter(torch.utils.data.DataLoader(Stubborn(), num_workers=2))
            next(batches)
            die()
        with handler():
            dist.all_reduce(ones())
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])


def test_torchruns_error_file_names_the_culprit(run, tmp_path):
    job = run(
        WAIT.format(failure="die()"), f"--log-dir={tmp_path}/logs", "--redirects=3", launcher="run"
    )
    job.assert_fault("died", [1])
    errors = {
        file.parent.name: json.loads(file.read_text())["message"]
        for file in tmp_path.glob("logs/**/error.json")
    }
    assert all("rank 1 was killed by SIGKILL" in error["message"] for error in errors.values())
    assert min(errors, key=lambda rank: int(errors[rank]["extraInfo"]["timestamp"])) == "1"


@pytest.mark.slow
def test_torchrun_leaves_the_others_their_grace_when_a_keeper_is_killed(run):
    failure = "os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)"
    job = run(WAIT.format(failure=failure) + "    time.sleep(1); note('done')", launcher="run")
    job.assert_fault("died", [1])
    assert (job.noted("done"), job.statuses) == ([0, 2], [1])


@pytest.mark.slow
def test_a_larger_job_whose_keepers_are_not_all_neighbours(run):
    job = run(WAIT.format(failure="die()"), ranks=7)
    job.assert_fault("died", [1])
    assert job.cohort(0)["ranks"] == [0, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_failing_exit_is_a_death_however_long_python_takes_to_shut_down(run):
    slow = "keep = type('Slow', (), {'__del__': lambda _, sleep=time.sleep: sleep(3)})()"
    job = run(WAIT.format(failure=f"{slow}; sys.exit(4)"), ranks=2)
    job.assert_fault("died", [1])
