"""Where a State begins: the last commit, the newest save, or the script's own values."""

import os
from typing import Any

import torch.distributed as dist

from .. import _native
from .._warn import say
from . import disk, from_memory


class Origin:
    def __init__(
        self, values: dict[str, Any], commission: _native.Commission, slots: list[int]
    ) -> None:
        """Resumes into `values`."""
        self.rank, world_size = _place()
        #: Of the save that the job began from, if any.
        self.name = ""
        if commission.resume is not None:
            self.name = from_memory.load(slots[commission.resume], values, lambda *_: None)
        elif (folder := commission.state_dir) is not None:
            self.name = disk.restore(folder, values, self.rank, world_size)
            if self.name and self.rank == 0:
                say(f"resuming from the save in {folder}")

    def notes(self) -> dict[str, Any]:
        """What the next commit keeps besides the values."""
        return {}


def _place() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
