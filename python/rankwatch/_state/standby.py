"""A State's part in `--standby script`: the live one finds room, and the standby's waits."""

import contextlib
import re
from pathlib import Path

import torch

from .. import _native
from .._runtime import link
from .._util.warn import warn_once
from .memory import allocation

#: What a process takes of a GPU outside torch's allocator: its context, NCCL and cuBLAS.
_OUTSIDE_TORCH = 3 << 29
#: By then the optimizer has its state, and commits their memory.
_COMMITS = 2


def wait_if_ahead() -> None:
    assert link.connection is not None
    if link.connection.worker_config.is_standby:
        torch.cuda.empty_cache()
        on_gpus = sum(map(torch.cuda.memory_reserved, _gpus()))
        link.await_turn_as_standby(_own_memory(), on_gpus)


class Room:
    """Made before a State resumes, when the worker has taken what a standby will."""

    def __init__(self) -> None:
        self._on_host = _own_memory()
        self._on_gpus = {
            gpu: torch.cuda.max_memory_reserved(gpu) + _OUTSIDE_TORCH for gpu in _gpus()
        }
        self._commits = 0

    def note_commit(self) -> None:
        self._commits += 1
        if self._commits != _COMMITS:
            return
        lacks = [f"GPU {gpu}" for gpu, needed in self._on_gpus.items() if _free(gpu) < needed]
        if (room := allocation.room()) and room[0] < 2 * self._on_host * _native.local_ranks():
            lacks.append(room[1])
        if lacks:
            warn_once(
                f"{lacks[0]} has no room for a standby beside this job, so restarts run the script "
                "from the top",
                on_each_rank=True,
            )
        else:
            _native.tell_room_for_standby(torch.cuda.is_initialized())


def _gpus() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [gpu for gpu in range(count) if torch._C._cuda_hasPrimaryContext(gpu)]


def _free(gpu: int) -> int:
    """Beside the most that this process has had."""
    given_back = torch.cuda.max_memory_reserved(gpu) - torch.cuda.memory_reserved(gpu)
    return int(torch.cuda.mem_get_info(gpu)[0] - given_back)


def _own_memory() -> int:
    """In bytes, without what it shares with the fork server. Zero if the kernel does not say."""
    with contextlib.suppress(OSError):
        if found := re.search(
            r"Private_Dirty: *(\d+)", Path("/proc/self/smaps_rollup").read_text()
        ):
            return int(found[1]) << 10
    return 0
