"""What rankwatch costs a healthy job: time added to a small collective, and a share of a core.

Several jobs of 2 ranks start, half of them watched. They take turns at batches of all_reduce on
16 numbers, so that a change in the machine's speed reaches all alike. A job's figure is the median
time of a call on rank 0. On NCCL that is the host's time, since the call does not wait for the GPU.

Then the watched jobs make 100 collectives a second, and rank 0 reads the CPU clocks of its keeper
and of rankwatch's threads.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

JOB = Path(__file__).with_name("overhead_job.py")
RANKS = 2

Job = list[subprocess.Popen[str]]


@contextlib.contextmanager
def started(launcher: list[str], backend: str) -> Iterator[Job]:
    """The ranks end when their stdin is closed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        env = {**os.environ, "OMP_NUM_THREADS": "1", "WORLD_SIZE": str(RANKS)}
        env |= {"MASTER_ADDR": "127.0.0.1", "RANKWATCH_REPORT_DIR": folder}
        command = [sys.executable, *launcher, str(JOB), backend, folder]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        job = [
            stack.enter_context(subprocess.Popen(command, env=env | {"RANK": str(rank)}, **pipes))
            for rank in range(RANKS)
        ]
        try:
            yield job
        finally:
            for rank in job:
                assert rank.stdin
                rank.stdin.close()


def order(job: Job, task: str, amount: float) -> None:
    for rank in job:
        print(task, amount, file=rank.stdin, flush=True)


def answer(job: Job) -> Any:
    lines = [rank.stdout.readline() for rank in job if rank.stdout]
    return json.loads(lines[0]) if all(lines) else sys.exit("a job has ended early")


def spread(samples: list[float], digits: int) -> str:
    median, least, most = (
        f"{statistic(samples):.{digits}f}" for statistic in (statistics.median, min, max)
    )
    return f"{median} ({least}-{most})"


def time_calls(jobs: list[Job], batches: int, calls: int) -> list[float]:
    """Each job's median, in microseconds."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(batches):
        for job, samples in zip(jobs, times, strict=True):
            order(job, "calls", calls)
            samples += answer(job)
    return [statistics.median(samples) / 1000 for samples in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--jobs", type=int, default=5, help="of each kind")
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=10, help="for the share of a core")
    options = parser.parse_args()
    # A longer batch would fill NCCL's queue, and the host would wait for the GPU.
    calls = 40 if options.backend == "nccl" else 400

    with contextlib.ExitStack() as stack:
        launchers = [[], ["-m", "rankwatch", "exec"]] * options.jobs
        jobs = [stack.enter_context(started(launcher, options.backend)) for launcher in launchers]
        for job in jobs:
            answer(job)
        medians = time_calls(jobs, options.batches, calls)
        for job in jobs[1::2]:
            order(job, "train", options.seconds)
        shares = [answer(job) for job in jobs[1::2]]

    stock, watched = medians[0::2], medians[1::2]
    added = statistics.median(watched) - statistics.median(stock)
    print(f"{options.backend}: median (least-most) of {options.jobs} jobs\n")
    print("| A small all_reduce | µs |\n|---|---|")
    print(f"| stock | {spread(stock, 1)} |\n| watched | {spread(watched, 1)} |")
    print(f"| added | {added:.1f}, or {added / statistics.median(stock):.1%} |\n")
    print("| At 100 collectives a second | % of a core |\n|---|---|")
    for name in sorted(shares[0]):
        print(f"| {name} | {spread([share[name] * 100 for share in shares], 2)} |")
    print(f"| all | {spread([sum(share.values()) * 100 for share in shares], 2)} |")


if __name__ == "__main__":
    main()
