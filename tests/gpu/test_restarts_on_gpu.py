"""What only a GPU shows of warm restarts and preemption."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
from support.jobs import eventually

pytestmark = pytest.mark.gpu

COUNTING = "from counting import *\n"


def test_a_fork_server_holds_nothing_of_the_gpu_and_its_workers_can_use_it(start):
    job = start(
        """
        def fail(step):
            if (attempt, step, rank) == (0, 3, 1):
                poison()
            if (attempt, step) == (1, 6):
                poison()
            if (attempt, step, rank) == (2, 9, 0):
                die()

        note("warm", is_warm=b"_RANKWATCH_FORK_SERVER" in Path("/proc/self/environ").read_bytes())
        count(10**6, fail, pause=0.01)
        """,
        *["--restarts=3", "--state-dir=state"],
        prelude=COUNTING,
        launcher="run",
        ranks=2,
    )
    eventually(
        lambda: [note for note in job.notes("step") if note["step"] > 12], "the last attempt"
    )
    workers = {note["worker"] for note in job.notes("pid")[-2:]}

    def read(pid, file):
        """The check of the host has processes that come and go."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/{file}").read_text()
        return ""

    users = {pid for pid in job.living() if "/dev/nvidia-uvm" in read(pid, "maps")}
    standbys = {pid for pid in job.living() if read(pid, "comm") == "rw-standby\n"}
    assert workers <= users and len(standbys) >= 2 and standbys.isdisjoint(users)
    os.kill(workers.pop(), signal.SIGTERM)
    assert job.finish().statuses == [143]
    assert [note["is_warm"] for note in job.notes("warm")] == [False] * 2 + [True] * 6
    assert [incident["kind"] for incident in job.incidents] == ["cuda_error", "cuda_error", "died"]
    # The notice starts a save at once, and the last commit may be a later one.
    assert len(list(job.folder.glob("state/save-*"))) in (1, 2)
