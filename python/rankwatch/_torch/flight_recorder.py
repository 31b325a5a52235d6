"""Writes the dump that torch's watchdog would have written, had it seen the fault."""

import os
from pathlib import Path

import torch

from .._runtime import callbacks

_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_YES = ("1", "y", "yes", "t", "true")


def dump_on_fault_if_asked(rank: int) -> None:
    prefix = next(filter(None, map(os.environ.get, _PREFIXES)), None)
    if os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT", "1" if prefix else "0").lower() in _YES:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        path = Path(f"{prefix or f'{cache}/torch/comm_lib_trace_rank_'}{rank}")
        callbacks.register(lambda _: _dump(path))


def _dump(path: Path) -> None:
    c10d = torch._C._distributed_c10d
    on_gpu = torch.cuda.is_initialized() and hasattr(c10d, "_dump_nccl_trace")
    # The dump asks CUDA about each event, and a thread of this name is spared the errors.
    torch.multiprocessing._set_thread_name("pt_nccl_dump")
    dump = c10d._dump_nccl_trace() if on_gpu else c10d._dump_fr_trace()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dump)
