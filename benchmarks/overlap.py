"""Whether compute goes on beside an asynchronous collective, under torchrun and under rankwatch.

Rank 0 starts an all_reduce for which rank 1 is late, multiplies two matrices, and waits for the
product only. With overlap that takes as long as the product, and without it as long as rank 1 is
late. Then it times a small all_reduce on the host, since the way to follow one depends on
CUDA_DEVICE_MAX_CONNECTIONS too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = Path(__file__).with_name("overlap_job.py")
LAUNCHERS = {"torchrun": ["torch.distributed.run"], "rankwatch": ["rankwatch", "run"]}


def measure(launcher: list[str], connections: int, late: float, turns: int) -> list[list[float]]:
    shape = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", *launcher, *shape, str(JOB), str(late), str(turns)]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": str(connections)}
        env |= {"OMP_NUM_THREADS": "1", "RANKWATCH_REPORT_DIR": folder}
        output = subprocess.check_output(command, env=env, text=True)
    figures: list[list[float]] = json.loads(output.splitlines()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--late", type=float, default=0.5, help="seconds, of rank 1")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    print(f"Rank 1 is {options.late} s late. Median (least-most) of {options.turns} turns.\n")
    print("| Connections | Launcher | Product done after, ms | A small all_reduce, µs |")
    print("|---|---|---|---|")
    for connections in options.connections:
        for name, launcher in LAUNCHERS.items():
            cells = [
                f"{statistics.median(samples):.1f} ({min(samples):.1f}-{max(samples):.1f})"
                for samples in measure(launcher, connections, options.late, options.turns)
            ]
            print(f"| {connections} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
