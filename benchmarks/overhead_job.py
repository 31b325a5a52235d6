"""One rank of ``overhead.py``, which gives its orders on stdin. It does not import rankwatch."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

#: The low bits of Linux's CPU clock for a process, and for a thread.
PROCESS, THREAD = 2, 6

backend, folder = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = "cpu"
if backend == "nccl":
    device = f"cuda:{rank % torch.cuda.device_count()}"
    torch.cuda.set_device(device)
    if torch.cuda.device_count() < size:
        # What --share-gpu does, here so that the stock jobs get it too.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def calls(count: float) -> list[int]:
    """The nanoseconds that each takes, after a few that warm the caches."""
    times = []
    for _ in range(10 + int(count)):
        start = time.perf_counter_ns()
        dist.all_reduce(data)
        times.append(time.perf_counter_ns() - start)
    data[0].item()
    return times[10:]


def cpu_seconds() -> dict[str, float]:
    clocks = {"keeper": ~os.getppid() << 3 | PROCESS}
    for task in Path("/proc/self/task").iterdir():
        if (name := (task / "comm").read_text().strip()).startswith("rankwatch"):
            clocks[f"thread {name}"] = ~int(task.name) << 3 | THREAD
    return {name: time.clock_gettime(clock) for name, clock in clocks.items()}


def train(seconds: float) -> dict[str, float]:
    """The share of a core that each part of rankwatch takes."""
    before, start = cpu_seconds(), time.monotonic()
    for step in range(1, int(seconds * 10) + 1):
        for _ in range(10):
            dist.all_reduce(data)
        data[0].item()
        time.sleep(max(0, start + step / 10 - time.monotonic()))
    after, elapsed = cpu_seconds(), time.monotonic() - start
    return {name: (after[name] - before[name]) / elapsed for name in before}


data = torch.zeros(16, device=device)
dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
print(json.dumps(calls(10)), flush=True)
for line in sys.stdin:
    task, amount = line.split()
    print(json.dumps((calls if task == "calls" else train)(float(amount))), flush=True)
dist.destroy_process_group()
