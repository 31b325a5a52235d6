"""A keeper that cannot start a thread, as under a limit on memory or on processes."""

import os
import resource
import signal
from pathlib import Path

from support.jobs import eventually


def test_stacks_are_read_again_once_a_thread_can_start(start):
    job = start(
        """
        init()
        note("ready")
        with handler():
            dist.barrier() if rank == 0 else time.sleep(600)  # late
        """,
        *["--warn-after=3s", "--unresponsive=never", "--timeout=never", "--grace=1s"],
        ranks=2,
    ).wait_for("ready")
    keeper = job.pid("keeper", 1)
    pages = int(Path(f"/proc/{keeper}/statm").read_text().split()[0])
    # That is room for some allocations, and not for a thread's stack.
    tight = (pages * resource.getpagesize() + 2**20, resource.RLIM_INFINITY)
    before = resource.prlimit(keeper, resource.RLIMIT_AS, tight)
    os.kill(job.pid("worker", 1), signal.SIGSTOP)
    eventually(lambda: job.said("warning"), "a look at the stopped worker")
    resource.prlimit(keeper, resource.RLIMIT_AS, before)
    os.kill(job.pid("worker", 0), signal.SIGKILL)
    eventually(lambda: job.said("rankwatch: died"), "the verdict")
    job.finish()
    assert job.own_line(1) == job.line("# late")
