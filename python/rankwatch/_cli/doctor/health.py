"""Checks this host as a keeper does after a fault, on every GPU that is visible."""

import os
import shlex
import sys
from collections.abc import Iterator

from ... import _native
from ..._util.paths import MAIN
from .finding import Finding


def examine() -> Iterator[Finding]:
    """The variables must be known to be valid."""
    command = shlex.split(os.environ.get("RANKWATCH_HOST_CHECK", ""))
    command[:1] = map(os.path.expanduser, command[:1])
    limit = os.environ.get("RANKWATCH_UNRESPONSIVE", "")
    for grade, text in _native.check_host(sys.executable, os.path.dirname(MAIN), command, limit):
        if grade == "failed":
            advice = f"The host {os.uname().nodename} is unhealthy: run no job on it."
            yield Finding("failed", "health", text, advice)
        else:
            yield Finding("ok" if grade == "passed" else "warning", "health", text)
