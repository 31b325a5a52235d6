"""`rankwatch status`."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from support.jobs import RANKWATCH, eventually


def status(*arguments):
    command = [*RANKWATCH, "status", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def name_of(job):
    """Other tests' jobs run beside this one."""

    def listed():
        lines = status("none").stderr.splitlines()
        names = [line.split()[0] for line in lines if job.folder.parent.name in line]
        return names[0] if len(names) == 1 else None

    return eventually(listed, "the job to be listed")


def test_status_shows_a_running_job_and_leaves_it_alone(start):
    job = start(
        """
        init()
        stop = ones(1) * 0
        while not stop:
            time.sleep(0.15 * (rank == 2))
            stop += (folder / "hold").exists()
            dist.all_reduce(stop)
        with rankwatch.phase("evaluate"):
            note("holding")
            while rank == 1 and not (folder / "go").exists(): time.sleep(0.01)  # slow
            dist.barrier()  # waits
        """,
        "--warn-after=never",
    )
    name = name_of(job.wait_for("pid"))

    def ask():
        return json.loads(status(name[:6], "--json").stdout)

    eventually(lambda: ask()["late"] == [2], "rank 2 to be seen as late")
    (job.folder / "hold").touch()
    job.wait_for("holding")
    waiting = eventually(
        lambda: [cohort for cohort in ask()["cohorts"] if cohort["wait"] > 1], "a long wait"
    )
    (slow,) = [cohort for cohort in ask()["cohorts"] if cohort["ranks"] == [1]]
    assert [(cohort["ranks"], cohort["phase"]) for cohort in waiting] == [([0, 2], "evaluate")]
    assert "barrier" in waiting[0]["collective"]
    assert (slow["wait"], slow["stack"][0]["line"]) == (0, job.line("# slow"))

    text = status(name).stdout
    assert all(wanted in text for wanted in (job.place("# slow"), job.place("# waits"), "evaluate"))
    assert "\x1b" not in text

    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    watcher = subprocess.Popen([*RANKWATCH, "status", name], stdout=terminal, env=environment)
    os.close(terminal)
    shown = b""
    while shown.count(f"Job {name}".encode()) < 2:
        shown += os.read(screen, 4096)
    (job.folder / "go").touch()
    job.finish().assert_healthy()
    assert watcher.wait(60) == 0
    os.close(screen)


@pytest.mark.slow
def test_status_shows_progress_places_and_a_stopped_rank(start):
    body = """
    def before_step(step):
        if (attempt, step, rank) == (0, 2, 1):
            os._exit(1)
        if (step, rank) == (5, 0):
            note("holding")
            time.sleep(600)
    count(9, before_step)
    """
    options = ["--restarts=2", "--state-dir=s", "--save-every=1s", "--unresponsive=never"]
    job = start(body, *options, prelude="from counting import *\n").wait_for("holding", [0])
    name = name_of(job)
    pids = {note["rank"]: note["worker"] for note in job.notes("pid")}

    def ask():
        return json.loads(status(name, "--json").stdout)

    def doings():
        return [(cohort["ranks"], cohort["doing"].split()[0]) for cohort in ask()["cohorts"]]

    eventually(lambda: doings() == [([0], "running"), ([1, 2], "waiting")], "the others to wait")
    os.kill(pids[2], signal.SIGSTOP)
    eventually(lambda: doings()[1:] == [([1], "waiting"), ([2], "stopped")], "rank 2 to be stopped")
    eventually(lambda: ask()["save_age"] is not None, "a save")
    found, host = ask(), os.uname().nodename
    assert (found["commit"], found["restarts_used"], found["restarts_allowed"]) == (5, 1, 2)
    assert found["commit_rate"] > 0 and found["commit_age"] > 0 and found["copy_lag"] is None
    assert [(cohort["hosts"], cohort["workers"]) for cohort in found["cohorts"]] == [
        ([host], [{"rank": rank, "host": host, "pid": pids[rank]}]) for rank in range(3)
    ]
    text = status(name).stdout
    assert all(words in text for words in ("Commits: 5, ", "1 of 2", f"{host}, pid {pids[1]}"))

    def title(pid):
        command = ["ps", "-ww", "-o", "comm=,args=", str(pid)]
        return " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())

    def standbys():
        return sum(title(pid).startswith("rw-standby rankwatch standby") for pid in job.living())

    eventually(lambda: standbys() == 6, "each rank's fork server and standby")
    # This worker has been a standby.
    assert "standby" not in title(pids[0])
    assert Path(f"/proc/{pids[0]}/cmdline").read_text().split("\0")[1:] == [str(job.script), ""]


def test_a_job_that_is_not_there_gets_a_clear_message():
    result = status("none")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no job" in result.stderr
