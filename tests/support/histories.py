"""Reads a history, as a file and through `rankwatch history`."""

import contextlib
import json
import subprocess

from .jobs import RANKWATCH


def history(*arguments):
    command = [*RANKWATCH, "history", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def summary_of(path):
    result = history(path, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def events_of(folder):
    """Those whose lines are whole."""
    events = []
    for line in (folder / "history.jsonl").read_text().splitlines():
        with contextlib.suppress(ValueError):
            events.append(json.loads(line))
    return events
