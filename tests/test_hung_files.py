"""A file system that hangs silences no verdict and no page.

Whoever opens a file with a lease, or a pipe that has no reader, waits as on a dead mount.
"""

import contextlib
import fcntl
import json
import os
import signal

from support.jobs import eventually

WAITS = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
PAGER = """--on-incident=sh -c 'cp "$0" draft && mv draft paged'"""


@contextlib.contextmanager
def hanging(file):
    """Fails if the block has outlasted the hang: the kernel breaks a lease after 45 s."""
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(file) as holder:
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        try:
            yield
            fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        finally:
            holder.close()
            signal.signal(signal.SIGIO, previous)


def test_hung_sources_and_a_hung_report_folder_delay_only_the_file(start, tmp_path):
    (source := tmp_path / "far.py").write_text("raise ValueError  # far")
    job = start(
        f"{WAITS}exec(compile('raise ValueError', {str(source)!r}, 'exec'))",
        PAGER,
        env={"TMPDIR": str(tmp_path)},
        prelude="",
        ranks=1,
    )
    (reports := job.folder / "rankwatch-reports").mkdir()
    # Ranks that have not met take turns at their report.
    turn = os.open(reports, os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX)
    with hanging(source):
        (job.folder / "go").touch()
        eventually((job.folder / "paged").exists, "the page")
        eventually(lambda: job.said("exception: rank 0 raised ValueError at far.py:1"), "a verdict")
        assert job.said("its file system does not answer")
        assert json.loads((job.folder / "paged").read_text())["kind"] == "exception"
        os.close(turn)
    job.finish()
    assert job.cohort(0)["stack"][-1]["source"] == "raise ValueError  # far"


def test_a_paging_program_that_hangs_as_it_loads_does_not_hold_the_keeper(start, tmp_path):
    (pager := tmp_path / "pager").write_text("#!/bin/sh\ntouch paged")
    pager.chmod(0o755)
    with hanging(pager):
        job = start("raise ValueError", f"--on-incident={pager}", prelude="", ranks=1)
        eventually(lambda: job.statuses == [1], "the keeper's end")
        assert job.said("exception: rank 0 raised ValueError")
    eventually((job.folder / "paged").exists, "the page")


def test_a_log_that_takes_nothing_does_not_hold_the_page(start, tmp_path):
    os.mkfifo(log := tmp_path / "log")
    pipe = os.open(log, os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, bytes(4096))
    job = start(
        "import os; os._exit(3)",
        "--on-incident=sh -c 'touch paged-${0##*-attempt}'",
        "--restarts=1",
        prefix=["sh", "-c", f'exec "$@" 2>{log}', "sh"],
        prelude="",
        ranks=1,
    )
    eventually(lambda: len([*job.folder.glob("paged-*")]) == 2, "both pages")
    os.close(pipe)
