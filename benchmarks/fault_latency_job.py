"""One job of ``fault_latency.py``. It does not import rankwatch."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

backend, fault, folder = sys.argv[1:]
rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
device = "cpu"
if backend == "nccl":
    device = f"cuda:{rank % torch.cuda.device_count()}"
    torch.cuda.set_device(device)
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # What --share-gpu does, here so that plain torchrun gets it too.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def stamp() -> None:
    now = time.monotonic()
    Path(folder, f"{attempt}.{rank}").write_text(repr(now))


def step() -> None:
    if model is None:
        dist.all_reduce(data)
    else:
        model(torch.ones(8, 256, device=device)).sum().backward()
    data[0].item()


def fail() -> None:
    if fault == "exception":
        raise ValueError(f"on purpose, in attempt {attempt}")
    elif fault == "device-assert":
        data[index] = 0
    elif fault == "left":
        sys.exit()
    elif fault == "mismatch":
        dist.all_reduce(data.view(torch.int32))
    elif fault == "deadlock":
        dist.all_reduce(data, group=other_group)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


ballast = torch.ones(1 << 30) if (rank, fault) == (1, "kill-4GiB") else None
data = torch.zeros(1024, device=device)
index = torch.zeros(1, dtype=torch.long, device=device)
data[index] = 0
index += len(data)
dist.init_process_group(backend)
other_group = dist.new_group()
dist.all_reduce(data, group=other_group)
model = None
if fault.endswith("backward"):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(device)
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.5)
# A fault that comes three times at one place would end the job.
for _ in range(50 + int(attempt)):
    step()

signal.alarm(3)
if rank == 1:
    if fault == "kill-in-backward":
        layers[4].weight.register_hook(lambda _: stamp())
        layers[4].weight.register_hook(lambda _: fail())
        step()
    elif fault == "kill-before-backward":
        # The others then wait at the end of theirs.
        layers(torch.ones(8, 256, device=device))
        time.sleep(0.05)
    stamp()
    fail()
    while True:
        step()
try:
    while True:
        step()
except Exception:
    stamp()
    # An exit would compete with the other survivor for a core.
    time.sleep(0.3)
