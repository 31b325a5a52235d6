"""`--on-incident`."""

import os
import shlex
import signal
import sys

from support.jobs import eventually

PAGER = """
import json, sys, time
with open("pages", "a") as pages:
    print(json.dumps([*sys.argv[1:-1], json.load(open(sys.argv[-1]))["kind"]]), file=pages)
time.sleep(600)
"""


def test_each_incident_pages_once_and_the_job_does_not_wait(start):
    job = start(
        """
        init()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            assert rank == 0, "$(touch shell) `touch shell`; touch shell"
            dist.barrier()
        note("ready")
        time.sleep(600)
        """,
        "--restarts=1",
        f"--on-incident={shlex.join([sys.executable, '-c', PAGER, 'two words', '$HOME'])}",
        ranks=2,
    )
    workers = [note["worker"] for note in job.wait_for("ready").notes("pid")[-2:]]
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: None not in job.statuses, "the job to end")
    eventually(lambda: "died" in (job.folder / "pages").read_text(), "the second page")
    assert (job.folder / "pages").read_text().splitlines() == [
        f'["two words", "$HOME", "{kind}"]' for kind in ("exception", "died")
    ]
    assert len(job.living()) == 2
    assert not (job.folder / "shell").exists()


def test_a_command_that_fails_gives_a_warning(run):
    option = "--on-incident=sh -c 'echo no route >&2; exit 3'"
    job = run("raise ValueError", option, prelude="", ranks=1)
    assert job.statuses == [1]
    assert len(job.said("no route")) == 1

    job = run("raise ValueError", "--on-incident=./missing", prelude="", ranks=1)
    assert job.said("is not a program that can be run")
    assert job.said("cannot start ./missing")
    assert job.incident["kind"] == "exception"
