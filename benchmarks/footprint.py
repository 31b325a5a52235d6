"""What rankwatch adds to a job's start, how large a keeper is, and whether anything grows."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = str(Path(__file__).with_name("footprint_job.py"))
LAUNCHERS = {"rankwatch": ["rankwatch", "run"], "torchrun": ["torch.distributed.run"]}


def run(launcher: list[str], ranks: int, *arguments: object) -> list[str]:
    command = [sys.executable, "-m", *launcher, "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", JOB, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"the job failed:\n{job.stderr[-3000:]}")
    return job.stdout.splitlines()


def start_up(launcher: list[str]) -> float:
    launched = time.monotonic()
    return float(run(launcher, 2, "start")[0]) - launched


def show(samples: list[float]) -> str:
    return f"{statistics.median(samples):.2f} s ({min(samples):.2f} to {max(samples):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--collectives", type=int, default=10_000_000)
    parser.add_argument("--restarts", type=int, default=100)
    options = parser.parse_args()

    rounds = [[start_up(launcher) for launcher in LAUNCHERS.values()] for _ in range(options.runs)]
    print(f"From the launch to the first collective on 2 ranks, {options.runs} jobs each:")
    for name, samples in zip(LAUNCHERS, zip(*rounds, strict=True), strict=True):
        print(f"  {name}: {show(list(samples))}")
    print(f"  added: {show([ours - theirs for ours, theirs in rounds])}\n", flush=True)

    print("| After | Keeper | Of that, its own | Fork server | Worker | Descriptors | Processes |")
    print("|---|---|---|---|---|---|---|")
    watched = LAUNCHERS["rankwatch"]
    print(*run(watched, 1, "collectives", options.collectives), sep="\n", flush=True)
    restarting = [*watched, f"--restarts={options.restarts}"]
    print(*run(restarting, 2, "restarts", options.restarts), sep="\n")


if __name__ == "__main__":
    main()
