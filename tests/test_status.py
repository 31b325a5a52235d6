"""`rankwatch status`."""

import json
import os
import pty
import subprocess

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


def test_a_job_that_is_not_there_gets_a_clear_message():
    result = status("none")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no job" in result.stderr
