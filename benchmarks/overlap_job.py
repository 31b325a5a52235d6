"""One rank of ``overlap.py``. It does not import rankwatch."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

late, turns = float(sys.argv[1]), int(sys.argv[2])
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank % torch.cuda.device_count())
if torch.cuda.device_count() < 2:
    # What --share-gpu does, here so that torchrun's job gets it too.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def product_ms(lateness: float) -> float:
    torch.cuda.synchronize()
    time.sleep(lateness * rank)
    start = time.perf_counter()
    work = dist.all_reduce(gradient, async_op=True)
    torch.mm(matrix, matrix, out=product)
    torch.cuda.current_stream().synchronize()
    took = time.perf_counter() - start
    work.wait()
    return took * 1e3


def call_us() -> float:
    torch.cuda.synchronize()
    times = []
    for _ in range(40):
        start = time.perf_counter()
        dist.all_reduce(small)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


dist.init_process_group("nccl")
matrix, product = torch.randn(2, 2048, 2048, device="cuda")
gradient, small = torch.zeros(1 << 18, device="cuda"), torch.zeros(16, device="cuda")
product_ms(0)
call_us()
figures = [[product_ms(late) for _ in range(turns)], [call_us() for _ in range(turns)]]
dist.destroy_process_group()
if rank == 0:
    print(json.dumps(figures))
