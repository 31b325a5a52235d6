"""Finds out whether the kernel's OOM kill of one worker would take its keeper too."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .finding import Finding

_LOSS = "There is then no warm restart, last save or report from this host"


def examine(cgroups: Iterable[Path]) -> Iterator[Finding]:
    """`cgroups` are the folders of this process's memory cgroup and of those above it."""
    for folder in cgroups:
        if _kills_as_a_group(folder):
            text = f"an OOM kill takes the keepers too: memory.oom.group is 1 in {folder}"
            advice = "Leave memory to spare, or set the kubelet's singleProcessOOMKill."
            yield Finding("warning", "memory", text, f"{_LOSS}. {advice}")
            break
    # Slurm sets this in each job, from its configuration or the option.
    if os.environ.get("SLURM_OOM_KILL_STEP") == "1":
        text = "an OOM kill takes the keepers too: Slurm ends the whole step (OOMKillStep)"
        advice = "Launch with srun --oom-kill-step=0."
        yield Finding("warning", "memory", text, f"{_LOSS}. {advice}")


def _kills_as_a_group(cgroup: Path) -> bool:
    with contextlib.suppress(OSError):
        return (cgroup / "memory.oom.group").read_text().strip() == "1"
    return False
