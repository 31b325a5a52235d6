"""What watching, and a commit after every step, add to a step of GPT-2 with AdamW.

One job under torchrun and one under rankwatch stay alive and take turns, so that a drift of the
clocks or the temperature meets all cases alike. In each round every case runs a few steps, in a
shuffled order, and is compared with torchrun's steps in that round. Each step reads its loss.
"""

import argparse
import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

JOB = Path(__file__).with_name("commit_cost_job.py")
LAUNCHERS = {
    "torchrun": ["torch.distributed.run"],
    "rankwatch": ["rankwatch", "run", "--restarts=1"],
}
#: For each case: its launcher, and what follows each step.
CASES = {
    "torchrun": ("torchrun", ["read"]),
    "watched": ("rankwatch", ["read"]),
    "commit": ("rankwatch", ["commit", "read"]),
    "commit on an idle GPU": ("rankwatch", ["read", "commit"]),
}


@contextlib.contextmanager
def start(launcher: str, parallel: str, options: argparse.Namespace) -> Iterator[socket.socket]:
    """Yields the socket that the ranks will connect to. They exit when they are hung up on."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/turns")
        server.listen(options.ranks)
        server.settimeout(300)
        command = [sys.executable, "-m", *LAUNCHERS[launcher], "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={options.ranks}", str(JOB)]
        command += [f"{folder}/turns", parallel, options.size, str(options.batch)]
        with subprocess.Popen(command, cwd=folder) as job:
            try:
                yield server
            except BaseException:
                job.terminate()
                raise


def turn(ranks: list[TextIO], steps: int, after: list[str]) -> float:
    """The slowest rank's mean step, in milliseconds."""
    for rank in ranks:
        print(json.dumps([steps, after]), file=rank, flush=True)
    answers = [rank.readline() for rank in ranks]
    if not all(answers):
        sys.exit("a job has failed")
    return max(map(float, answers)) * 1000


def measure(parallel: str, options: argparse.Namespace) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        servers = {
            launcher: stack.enter_context(start(launcher, parallel, options))
            for launcher in LAUNCHERS
        }
        jobs: dict[str, list[TextIO]] = {launcher: [] for launcher in LAUNCHERS}
        for launcher in list(LAUNCHERS) * options.ranks:
            connection = stack.enter_context(servers[launcher].accept()[0])
            jobs[launcher].append(stack.enter_context(connection.makefile("rw")))

        for launcher, after in CASES.values():
            turn(jobs[launcher], 4, after)
        times: dict[str, list[float]] = {case: [] for case in CASES}
        for number in range(options.rounds):
            for case in random.Random(number).sample(list(CASES), len(CASES)):
                launcher, after = CASES[case]
                times[case].append(turn(jobs[launcher], options.steps, after))
        return times


def summarise(samples: list[float], form: str, unit: str) -> str:
    median, least, most = statistics.median(samples), min(samples), max(samples)
    return f"{median:{form}}{unit} ({least:{form}} to {most:{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    parser.add_argument("--size", choices=["tiny", "30m", "124m", "1.5b"], default="124m")
    parser.add_argument("--batch", type=int, default=40, help="sequences on each rank")
    parser.add_argument("--ranks", type=int, default=1, help="each needs a GPU of its own")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=8, help="in each turn")
    options = parser.parse_args()

    print(f"GPT-2 {options.size}: median (least to most) of {options.rounds} rounds\n")
    print(f"| | {' | '.join(CASES)} |\n|{'---|' * (len(CASES) + 1)}", flush=True)
    for parallel in options.parallel:
        stock, *others = measure(parallel, options).values()
        added = [[100 * (a / b - 1) for a, b in zip(times, stock, strict=True)] for times in others]
        columns = [
            summarise(stock, ".1f", " ms"),
            *(summarise(percents, "+.2f", "%") for percents in added),
        ]
        print(f"| {parallel} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
