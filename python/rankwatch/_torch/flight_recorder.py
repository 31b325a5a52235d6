"""Writes the dump that torch's watchdog would have written, had it seen the fault."""

import os
from pathlib import Path

import torch

from . import mesh

_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_YES = ("1", "y", "yes", "t", "true")


def dump_if_asked(_: object) -> None:
    prefix = next(filter(None, map(os.environ.get, _PREFIXES)), None)
    asked = os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT", "1" if prefix else "0")
    if asked.lower() not in _YES or mesh.place is None:
        return
    c10d = torch._C._distributed_c10d
    on_gpu = torch.cuda.is_initialized() and hasattr(c10d, "_dump_nccl_trace")
    # The dump asks CUDA about each event, and a thread of this name is spared the errors.
    torch.multiprocessing._set_thread_name("pt_nccl_dump")
    dump = c10d._dump_nccl_trace() if on_gpu else c10d._dump_fr_trace()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(f"{prefix or cache / 'torch' / 'comm_lib_trace_rank_'}{mesh.place[0]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dump)
