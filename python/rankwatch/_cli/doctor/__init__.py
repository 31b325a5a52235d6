"""``rankwatch doctor``: finds out what would be watched here, by trying it."""

import platform
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..._state.memory import allocation
from ..._util.warn import mask
from . import health, oom, settings, trial
from .finding import Finding

_TIGHT_GIB = 1


def main() -> int:
    # Leaving by an exception ends the trial's processes, and removes its folder.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    failed = set()
    with tempfile.TemporaryDirectory(prefix="rankwatch-doctor-") as folder:
        for finding in _examine(Path(folder)):
            print(mask(str(finding)), flush=True)
            if finding.grade == "failed":
                failed.add(finding.topic)
    verdict = f"A job here would {'not ' if failed - {'health'} else ''}be watched."
    print(f"\n{verdict}{' This host is unhealthy.' if 'health' in failed else ''}")
    return int(bool(failed))


def _examine(folder: Path) -> Iterator[Finding]:
    version = settings.ask("--version").stdout.strip()
    python = f"Python {platform.python_version()} at {sys.executable}"
    yield Finding("ok", "versions", f"{version}, {python}, {platform.machine()}")
    found = list(settings.examine())
    yield from found or [Finding("ok", "settings", "no variable conflicts")]
    if all(finding.grade != "failed" for finding in found):
        yield from health.examine()
        yield from trial.run(folder)
    yield _judge_room()
    yield from oom.examine(folder for folder, _ in allocation.cgroups())


def _judge_room() -> Finding:
    if (found := allocation.room()) is None:
        return Finding("warning", "snapshots", "the free memory is unknown", "Mount /proc.")
    room, limit = max(found[0], 0) / 2**30, found[1]
    text = f"{limit} leaves {room:.1f} GiB for all ranks here"
    advice = (
        "Each keeps 2 snapshots of its State, 1 more with --state-dir, 2 more on several hosts."
    )
    if room < _TIGHT_GIB:
        return Finding("warning", "snapshots", text, f"{advice} Give the job more memory.")
    return Finding("ok", "snapshots", text, advice)
