"""What a keeper learns from its worker's socket, and from its end."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support.jobs import eventually
from support.seccomp import denying

# Runs a command for which pidfd_open fails, as nothing can be learned from it on an older kernel.
WITHOUT_PIDFD = denying(434, "ENOSYS")
KERNEL = tuple(map(int, os.uname().release.split("-")[0].split(".")[:2]))


def test_the_keeper_hears_on_after_garbage(run):
    job = run(
        r"""
        import os
        from rankwatch._util.handover import launch_environment

        keeper = int(launch_environment()["_RANKWATCH_SOCKET"])
        for garbage in [b"\1\0\0\0\xff", b"a line for a log\n", b"\0\0\1\0"]:
            os.write(keeper, garbage)
        raise ValueError("heard")
        """,
        prelude="",
        ranks=1,
    )
    assert (job.incident["kind"], job.incident["error"]) == ("exception", "heard")
    assert len(job.said("has written to rankwatch's own socket")) == 1


@pytest.mark.parametrize(
    ("has_pidfd", "ending", "summary"),
    [
        (True, "os.kill(os.getpid(), 9)", "rank 0 was killed by SIGKILL"),
        (False, "os.kill(os.getpid(), 9)", "rank 0 was killed by an unknown signal"),
        (False, "os._exit(0)", None),
        (False, "pass", None),
    ],
)
def test_a_sidecar_knows_the_end_of_a_worker_that_is_already_reaped(
    start, has_pidfd, ending, summary
):
    if has_pidfd and KERNEL < (6, 15):
        pytest.skip("this kernel forgets how a reaped process ended")
    job = start(
        f"""
        import os, time, rankwatch
        rankwatch.install()
        rankwatch._runtime.sidecar.start_if_due()
        open("ready", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        {ending}
        """,
        prefix=[] if has_pidfd else [sys.executable, "-c", WITHOUT_PIDFD],
        launcher="python",
        prelude="",
        ranks=1,
    )
    eventually((job.folder / "ready").exists, "the sidecar")
    (sidecar,) = set(job.living()) - {job.processes[0].pid}
    os.kill(sidecar, signal.SIGSTOP)
    eventually(lambda: ") T " in Path(f"/proc/{sidecar}/stat").read_text(), "its stop")
    (job.folder / "go").touch()
    job.processes[0].wait()
    os.kill(sidecar, signal.SIGCONT)
    summaries = [incident["summary"] for incident in job.finish().incidents]
    assert summaries == ([summary] if summary else [])
