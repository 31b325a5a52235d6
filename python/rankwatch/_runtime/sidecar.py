"""Gives a keeper to a process that no keeper has started.

That waits until the process forms a group or makes a State, because launchers and data-loader
workers run the same code as ranks do.
"""

import os
import socket
import subprocess
import sys
import threading

from .. import _native
from .._util.handover import launch_environment
from .._util.paths import MAIN
from .._util.warn import warn_once
from . import link

#: Only their values at the launch choose a policy, and not what a script or a framework sets.
_FROM_THE_LAUNCH = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_ENABLE_MONITORING",
)

#: Set in a rank's environment, so that its data-loader workers do not warn.
JOINED = "_RANKWATCH_JOINED"

#: A keeper is to be started when one is needed.
is_due = False
_lock = threading.Lock()


def start_if_due() -> bool:
    """Says whether this process is watched."""
    global is_due
    if is_due:
        with _lock:
            try:
                if is_due:
                    link.connect(_start())
                    from . import catchers

                    catchers.install()
            except (OSError, subprocess.SubprocessError) as error:
                warn_once(f"this rank is not watched: {error}", on_each_rank=True)
            finally:
                is_due = False
    return _native.is_watched()


def _start() -> socket.socket:
    variables = {name: value for name, value in os.environ.items() if name not in _FROM_THE_LAUNCH}
    variables |= {
        name: value for name, value in launch_environment().items() if name in _FROM_THE_LAUNCH
    }
    variables["_RANKWATCH_ADOPT"] = str(os.getpid())
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    program = [sys.executable, "-S", MAIN, "exec"]
    with theirs:
        # It forks and returns at once, so the script has no child that it does not know of.
        subprocess.run(
            program,
            env=variables,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
    return ours
