"""A job's last save: who waits for it, what its failure does, and what cannot hold it up."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support.jobs import RANKWATCH, environment_for, eventually, free_port
from support.saved import saved_step

COUNTING = "from counting import *\n"
INSTALLED = f"{COUNTING}rankwatch.install()\n"
STATE_DIR = {"RANKWATCH_STATE_DIR": "state"}


def launch_line(line='exec "$@"'):
    """How to start one rank under `exec --`, with this shell line around its Python."""
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    return {
        "launcher": [*RANKWATCH, "exec", "--", "sh", "-c", line, "sh", sys.executable],
        "env": STATE_DIR | place | {"MASTER_PORT": str(free_port())},
        "prelude": COUNTING,
        "ranks": 1,
    }


def installed(ranks):
    return {"launcher": "python", "env": STATE_DIR, "prelude": INSTALLED, "ranks": ranks}


SPOIL_THE_FOLDER = """
import atexit
atexit.register(note, "exit handler")
count(3)
if rank == 0:
    put_a_file_in_place_of(folder / "state")
dist.barrier()
if rank == 1:
    note("exit handler")
    os._exit(0)
"""


@pytest.mark.parametrize(
    "how",
    [
        {"env": STATE_DIR, "prelude": COUNTING, "ranks": 1},
        pytest.param(installed(2), marks=pytest.mark.slow),
        pytest.param(launch_line('"$@"; exit 0'), marks=pytest.mark.slow),
    ],
    ids=["exec", "install", "a launch line that hides the status"],
)
def test_a_job_whose_last_save_fails_has_failed(run, how):
    job = run(SPOIL_THE_FOLDER, **how)
    assert set(job.statuses) == {1}
    assert job.noted("exit handler") == list(range(job.ranks))
    assert len(job.said("the state was not saved")) == 1
    assert job.said("its last commit is not saved")
    assert "previous save" not in job.stderr
    assert job.incidents == []


@pytest.mark.parametrize(
    ("how", "end", "statuses"),
    [
        (installed(2), "rank and os._exit(0)", [0, 0]),
        pytest.param(launch_line(), "die()", [-signal.SIGKILL], marks=pytest.mark.slow),
    ],
    ids=["install", "a launch line whose worker is killed"],
)
def test_the_save_is_there_when_the_launch_returns(start, how, end, statuses):
    job = start(f"count(3).commit()\n{end}", **how)
    eventually(lambda: any(status is not None for status in job.statuses), "the first exit")
    assert saved_step(job.folder / "state") == 3
    assert job.finish().statuses == statuses
    assert not job.said("warning")


@pytest.mark.slow
def test_a_launch_line_passes_signals_on_and_leaves_a_job_in_the_background(start):
    line = """trap 'echo once; exit 7' USR1; "$@" & while :; do sleep 0.1; done"""
    job = start("count(10**6, pause=0.05)", **launch_line(line)).wait_for("step")
    os.kill(job.processes[0].pid, signal.SIGUSR1)
    eventually(lambda: job.statuses == [7], "the command's status")
    assert job.stdout == "once\n"
    os.kill(job.pid("worker", 0), signal.SIGTERM)
    assert job.finish().said("the last commit is saved")


def fork_server_of(job, rank):
    """Right only while the worker is not one of its forks."""
    keeper = job.pid("keeper", rank)
    children = Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()
    return next(
        int(pid)
        for pid in children
        if b"_RANKWATCH_FORK_SERVER=" in Path(f"/proc/{pid}/environ").read_bytes()
    )


@pytest.mark.slow
def test_a_frozen_fork_server_blocks_neither_restart_nor_save(start):
    body = """
        count(5, lambda step: step == 2 and not attempt and (note("stuck"), time.sleep(600)))
        wait_for("never", [0])
        """
    job = start(body, "--state-dir=state", "--restarts=1", prelude=COUNTING, ranks=1)
    for event, attempt in (("stuck", 0), ("done", 1)):
        job.wait_for(event)
        assert os.getpgid(job.notes("pid")[attempt]["worker"]) == job.processes[0].pid
        os.kill(fork_server_of(job, 0), signal.SIGSTOP)
        os.kill(job.notes("pid")[attempt]["worker"], signal.SIGKILL)
    job.finish()
    assert [note["step"] for note in job.notes("resumed")] == [0, 2]
    assert len(job.said("was frozen, and is replaced")) == 2
    assert saved_step(job.folder / "state") == 5


#: A library that the fork server imports as the worker did, and in which each saver of rank 1
#: does the next of these deeds.
MEDDLER = """
import os, signal, sys, time

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

def meddle(event, details, done=[]):
    if event == "open" and ".distcp" in str(details[0]) and os.environ["RANK"] == "1" and not done:
        done.append(True)
        with open("savers", "a") as savers:
            number = savers.tell()
            savers.write(".")
        [{deeds}][number]()

sys.addaudithook(meddle)
"""


#: Rank 1's fork server is slow to say what it has forked, and rank 0's saver is slower yet.
LATE_ANSWER = """
import os, sys, time

def delay(event, details):
    if event == "open" and ".distcp" in str(details[0]):
        time.sleep(4)

if os.environ["RANK"] == "1":
    os.register_at_fork(after_in_parent=lambda: time.sleep(1))
else:
    sys.addaudithook(delay)
"""


def with_library(tmp_path, source):
    """How to start a job whose fork servers and savers run this code too."""
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "trl.py").write_text(source)
    path = f"{packages}:{environment_for(tmp_path)['PYTHONPATH']}"
    env = STATE_DIR | {"PYTHONPATH": path, "RANKWATCH_RESTARTS": "1"}
    return {"env": env, "prelude": f"{COUNTING}import trl\n", "ranks": 2}


@pytest.mark.slow
def test_a_frozen_saver_is_replaced_and_a_slow_one_is_not(run, tmp_path):
    library = MEDDLER.format(deeds="freeze, lambda: time.sleep(5)")
    job = run("count(3)", "--unresponsive=3s", **with_library(tmp_path, library))
    assert job.statuses == [0, 0]
    (warning,) = job.said("warning")
    assert "the save begins again: on rank 1, the saver was frozen" in warning
    assert saved_step(job.folder / "state") == 3


@pytest.mark.slow
def test_a_save_outlives_a_launcher_that_kills_right_after_sigterm(start):
    """As mpirun does, to each rank's process group, and long before the next commit."""
    body = "count(9, lambda step: step == 4 and (note('stuck'), time.sleep(600)))"
    job = start(body, "--state-dir=state", "--grace=2m", prelude=COUNTING, ranks=1)
    fork_server = fork_server_of(job.wait_for("stuck"), 0)
    os.kill(fork_server, signal.SIGSTOP)  # As if it were still importing torch.
    keeper = job.processes[0]
    os.killpg(keeper.pid, signal.SIGTERM)
    eventually(lambda: list(job.folder.glob(f"state/.lock/*={fork_server}=*")), "the save's order")
    os.killpg(keeper.pid, signal.SIGKILL)
    keeper.wait()
    os.kill(fork_server, signal.SIGCONT)
    eventually(lambda: not job.living(), "the saver's end")
    assert saved_step(job.folder / "state") == 4
    assert not job.said("warning")


@pytest.mark.slow
def test_a_saver_may_be_done_before_the_keeper_has_heard_of_it(start, tmp_path):
    job = start("count(10**6, pause=0.02)", **with_library(tmp_path, LATE_ANSWER))
    eventually(lambda: len(job.notes("step")) > 10, "some commits")
    for rank in range(2):
        os.kill(job.pid("keeper", rank), signal.SIGTERM)
    job.finish()
    assert (job.statuses, job.said("warning")) == ([143, 143], [])
    assert saved_step(job.folder / "state") == max(note["step"] for note in job.notes("step"))
