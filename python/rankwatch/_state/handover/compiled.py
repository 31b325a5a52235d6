"""Brings what `torch.compile` has made to a host that joins the job, whose caches are cold."""

import contextlib
import os
import sys

import torch

from .fetcher import GoneError
from .local import Agent


def keep(descriptor: int) -> None:
    """Writes all that this process has compiled or found in its caches, if some of it is new."""
    cache = sys.modules.get("torch.compiler._cache")
    is_due = cache is not None and cache.CacheArtifactManager.need_serialize()
    if is_due and (saved := torch.compiler.save_cache_artifacts()):
        with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as file:
            file.seek(0)
            file.write(saved[0])
            file.truncate()


def load(agent: Agent, rank: int) -> None:
    """Fills this host's caches. Where that fails, torch compiles as it would have."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    with contextlib.suppress(GoneError, OSError):
        if artifacts := agent.compiled(rank % agent.commit.world_size, local_rank):
            torch.compiler.load_cache_artifacts(artifacts)
