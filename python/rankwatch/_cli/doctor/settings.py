"""Looks for variables that stop rankwatch, or make it do less than its user expects."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator

from .finding import Finding

COMMAND = [sys.executable, "-m", "rankwatch"]

#: What tells a process its place in a job. The doctor may be run from within one.
_PLACE = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)$|(MASTER|TORCHELASTIC|_RANKWATCH)_")

#: For each variable: the values that matter, what they do, and what to do.
_CONFLICTS = {
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": (
        "1",
        "makes the driver abort a rank on a CUDA error, or with skip_abort hide the error",
        "Unset it, except to debug a kernel.",
    ),
    "TORCH_DISTRIBUTED_DEBUG": (
        "detail",
        "makes torch compare each call on a hidden group, which is not watched",
        "Unset it: rankwatch finds mismatches by itself.",
    ),
    "NCCL_SOCKET_IFNAME": (
        "=?lo",
        "keeps NCCL and the keepers' links within this host",
        "For several hosts, name the interface that joins them.",
    ),
    "RANKWATCH_SHARE_GPU": (
        "1|y|yes|t|true|on",
        "puts all local ranks on one GPU",
        "Unset it, except for drills and tests.",
    ),
    "RANKWATCH_POLICY": (
        "observe",
        "only reports: no collective is cancelled, and no Fault is raised",
        "Unset it to have faults delivered.",
    ),
    "PYTHON_EXEC": (
        ".+",
        "makes `rankwatch run` use that Python for the ranks, and this check is of another",
        "Install rankwatch there too, and run its doctor.",
    ),
}
_MONITORING = (
    "0|n|no|f|false",
    "means that a frozen rank is only found by the timeout",
    "Unset it, or give --unresponsive.",
)


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _PLACE.match(name)}


def ask(*arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [*COMMAND, *arguments],
        env=environment() | {"RANK": "0", "WORLD_SIZE": "1", "NO_COLOR": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )


def examine() -> Iterator[Finding]:
    yield from _from_the_command()
    conflicts = dict(_CONFLICTS)
    if not os.environ.get("RANKWATCH_UNRESPONSIVE"):
        conflicts["TORCH_NCCL_ENABLE_MONITORING"] = _MONITORING
    for name, (values, effect, advice) in conflicts.items():
        if re.fullmatch(values, value := os.environ.get(name, "").strip(), re.IGNORECASE):
            yield Finding("warning", "settings", f"{name}={value} {effect}", advice)


def _from_the_command() -> Iterator[Finding]:
    """What `exec` says of the settings, with a command that can cause no incident."""
    result = ask("exec", "--restarts=0", "--", sys.executable, "-I", "-S", "-c", "")
    said = re.findall(r"^rankwatch: (?:warning: |error: )?(.*)", result.stderr, re.MULTILINE)
    if result.returncode:
        why = "; ".join(said) or f"`rankwatch exec` ends with status {result.returncode}"
        yield Finding("failed", "settings", why, "No job can start until this is mended.")
    else:
        yield from (Finding("warning", "settings", line) for line in said)
