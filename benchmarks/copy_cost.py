"""What copies on another host add to a step of GPT-2 with AdamW, and how many bytes they send.

Two jobs run on the CPU, each with two launchers of one rank, and both commit after every step. The
launchers of one job pass for two hosts, so it makes copies, over loopback. The jobs take turns, as
in commit_cost.py. Copies need a free core for each rank: with fewer than four cores, the share of
commits that are copied shows what they get.
"""

import argparse
import contextlib
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from commit_cost import JOB, summarise, turn
from recovery import free_port

CASES = {"plain": ["127.0.0.1", "127.0.0.1"], "copies": ["127.0.0.1", "127.0.0.2"]}
COPIED = re.compile(r"a commit is copied .*count: (\d+) } bytes=(\d+)")
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "RANKWATCH_LOG": "rankwatch_keeper::copies=debug",
}


@contextlib.contextmanager
def start(folder: Path, case: str, arguments: list[str]) -> Iterator[list[TextIO]]:
    """Yields a line to each rank. They exit when they are hung up on."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / f"{case}.log", "a"))
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(f"{folder}/{case}")
        server.listen()
        server.settimeout(300)
        port = free_port()
        for number, host in enumerate(CASES[case]):
            command = [sys.executable, "-m", "rankwatch", "run", "--nnodes=2"]
            command += [f"--node-rank={number}", f"--master-port={port}", "--master-addr=127.0.0.1"]
            command += [str(JOB.resolve()), server.getsockname(), *arguments]
            environment = os.environ | VARIABLES | {"_RANKWATCH_HOST": host}
            launcher = subprocess.Popen(command, cwd=folder, env=environment, stderr=log)
            stack.enter_context(launcher)
            stack.callback(launcher.terminate)
        connections = [stack.enter_context(server.accept()[0]) for _ in CASES[case]]
        yield [stack.enter_context(connection.makefile("rw")) for connection in connections]


def measure(parallel: str, options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        times: dict[str, list[float]] = {case: [] for case in CASES}
        try:
            with contextlib.ExitStack() as stack:
                arguments = [parallel, options.size, str(options.batch)]
                jobs = {case: stack.enter_context(start(folder, case, arguments)) for case in CASES}
                for ranks in jobs.values():
                    turn(ranks, 2, ["commit"])
                for number in range(options.rounds):
                    for case in random.Random(number).sample(list(CASES), len(CASES)):
                        times[case].append(turn(jobs[case], options.steps, ["commit"]))
        except BaseException:
            sys.stderr.writelines(log.read_text() for log in folder.glob("*.log"))
            raise
        plain, copied = (COPIED.findall(Path(name, f"{case}.log").read_text()) for case in CASES)
    if plain or not copied:
        sys.exit(f"{len(copied)} copies were made where some should be, and {len(plain)} elsewhere")
    added = [100 * (a / b - 1) for a, b in zip(times["copies"], times["plain"], strict=True)]
    sizes = [int(size) / 1e6 for _, size in copied]
    counts = {int(count) for count, _ in copied}
    columns = [
        summarise(times["plain"], ".1f", " ms"),
        summarise(added, "+.2f", "%"),
        f"{statistics.median(sizes):.3f} MB (at most {max(sizes):.3f})",
        f"{len(counts)} of {max(counts)}",
    ]
    return f"| {parallel} | {' | '.join(columns)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    parser.add_argument("--size", choices=["tiny", "30m", "124m"], default="30m")
    parser.add_argument("--batch", type=int, default=1, help="sequences on each rank")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=4, help="in each turn")
    options = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(
        f"GPT-2 {options.size}, {cores} cores: median (least to most) of {options.rounds} rounds\n"
    )
    print("| | step | copies add | a rank sends for a copy | commits copied |\n" + "|---" * 5 + "|")
    for parallel in options.parallel:
        print(measure(parallel, options), flush=True)


if __name__ == "__main__":
    main()
