"""One job of ``footprint.py``. Rank 0 prints the figures."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def megabytes(pid: int, field: str = "VmRSS") -> str:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(
        f"{int(line.split()[1]) * 1024e-6:.1f} MB" for line in lines if line.startswith(field)
    )


def print_row(after: str) -> None:
    time.sleep(1)  # For the keeper's passing threads to end.
    keeper = Path(f"/proc/{os.getppid()}")
    children = [
        int(pid) for file in keeper.glob("task/*/children") for pid in file.read_text().split()
    ]
    others = (pid for pid in children if pid != os.getpid())
    fork_server = [
        pid for pid in others if b"_FORK_SERVER" in Path(f"/proc/{pid}/environ").read_bytes()
    ]
    row = [after, megabytes(os.getppid()), megabytes(os.getppid(), "RssAnon")]
    row += [megabytes(fork_server[0]) if fork_server else "none", megabytes(os.getpid())]
    row += [str(len(os.listdir(keeper / "fd"))), str(len(children))]
    print(f"| {' | '.join(row)} |")


def make_collectives(count: int) -> None:
    for made in range(1, count + 1):
        dist.all_reduce(data)
        if made in (count // 10, count):
            print_row(f"{made:,} collectives")


def restart(count: int) -> None:
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt in (count // 10, count) and dist.get_rank() == 0:
        print_row(f"{attempt} restarts")
    dist.barrier()
    if attempt < count and dist.get_rank() == attempt % 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


dist.init_process_group("gloo")
data = torch.zeros(1)
dist.all_reduce(data)
if sys.argv[1] != "start":
    {"collectives": make_collectives, "restarts": restart}[sys.argv[1]](int(sys.argv[2]))
elif dist.get_rank() == 0:
    print(time.monotonic())
dist.destroy_process_group()
