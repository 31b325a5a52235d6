"""What every test job imports. A job's events go to a file, one JSON object a line."""

import contextlib
import gc
import itertools
import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

# Importing torch is most of a test's time, and a fifth of that is the collector's.
gc.disable()

import rankwatch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

gc.freeze()
gc.enable()

rank = int(os.environ.get("RANK", 0))
size = int(os.environ.get("WORLD_SIZE", 1))
backend = os.environ["KIT_BACKEND"]
device = "cuda" if backend == "nccl" else "cpu"
folder = Path(os.environ["KIT_FOLDER"])

_inits = itertools.count()

# ruff: noqa: E402, F401


def note(event, **details):
    line = json.dumps({"event": event, "rank": rank, "at": time.time(), **details})
    with open(folder / "notes", "a") as notes:
        notes.write(line + "\n")


def wait_for(event, ranks):
    """Waits until each of these ranks has noted the event."""
    while True:
        lines = (folder / "notes").read_text().split("\n")[:-1]
        if set(ranks) <= {
            entry["rank"] for entry in map(json.loads, lines) if entry["event"] == event
        }:
            return
        time.sleep(0.01)


def init(connect=True, **options):
    dist.init_process_group(backend, **options)
    note("pid", worker=os.getpid(), keeper=os.getppid())
    if connect:
        dist.all_reduce(ones())
        sync()
        # No rank goes on to fail while another is still in that call.
        event = f"connected {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {next(_inits)}"
        note(event)
        wait_for(event, range(size))


def ones(count=4, **options):
    return torch.ones(count, device=device, **options)


def sync():
    if device == "cuda":
        torch.cuda.synchronize()


def captured(work):
    """A CUDA graph of what `work` does."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def pass_round(sent, received):
    """Each rank sends to the next, in one batch."""
    send = dist.P2POp(dist.isend, sent, (rank + 1) % size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % size)]):
        work.wait()


def let_others_block(culprit=1):
    """Returns at once on the others, and on the culprit once they are inside their next call."""
    note("arrived")
    if rank == culprit:
        wait_for("arrived", range(size))
        time.sleep(float(os.environ.get("KIT_SETTLE", 0.5)))


def die(number=signal.SIGKILL):
    note("failing")
    os.kill(os.getpid(), number)


def poison(how="assert"):
    """Kills this rank's CUDA context, and does not wait for that."""
    note("failing")
    if how == "assert":
        _target[_index] = 0
    else:
        _wild.add_(1)


if device == "cuda" and "KIT_FAKE_GPU" not in os.environ:
    _target, _index = ones(1), torch.zeros(1, dtype=torch.long, device=device)
    # Loading a kernel waits for the whole GPU, so each is used once while that is harmless.
    _target[_index] = 0
    _target.add_(1)
    _index += 7

    class _Wild:
        """A view whose second element lies a terabyte past its first."""

        @property
        def __cuda_array_interface__(self):
            data = (_target.data_ptr(), False)
            return {
                "shape": (2,),
                "strides": (1 << 40,),
                "typestr": "<f4",
                "data": data,
                "version": 2,
            }

    _wild = torch.as_tensor(_Wild())
    _wild[:1].add_(1)


@contextlib.contextmanager
def handler():
    """Notes the exception, and runs a handler that a second exception would cut short."""
    try:
        yield
    except rankwatch.Fault as fault:
        heard = time.time()
        details = {"kind": fault.kind, "culprits": fault.culprits, "tainted": fault.tainted}
        note("fault", at=heard, text=str(fault), report=str(fault.report), **details)
    except Exception as error:
        note("error", type=type(error).__name__, text=str(error))
    else:
        note("passed")
    for _ in range(20):
        time.sleep(0.01)
    note("handled")
