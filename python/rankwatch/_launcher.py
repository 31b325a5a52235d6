"""Runs torchrun in this process, with ``rankwatch exec`` as each rank's program."""

import contextlib
import os
import shutil
import signal
import socket
import struct
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config

from ._cli import PACKAGE, fail
from ._patching import wrap
from ._warn import say

RELAY = "_RANKWATCH_RELAY"
HOLD = "_RANKWATCH_HOLD"
PREEMPTED = 143
#: torchrun's default, in seconds.
_READ_TIMEOUT = 60
_ONE_HOST = ("1", "1:1")


def run(arguments: list[str]) -> None:
    parser = torchrun.get_args_parser()
    parser.prog = "rankwatch run"
    parser.usage = "rankwatch run [OPTIONS] [TORCHRUN'S OPTIONS] SCRIPT [ARGS]..."
    options = parser.parse_args(arguments)
    script = options.training_script
    if options.no_python and options.module:
        fail("--no-python and -m do not go together")
    if options.no_python and not shutil.which(script):
        fail(f"cannot start {script}: there is no such program")
    if not (options.module or options.no_python or os.path.exists(script)):
        fail(f"cannot open the script {script}: No such file or directory")

    keeper = ["-S", os.path.join(PACKAGE, "__main__.py"), "exec"]
    program = ["--", script] if options.no_python else ["-u", *["-m"] * options.module, script]
    options.training_script_args = [*keeper, *program, *options.training_script_args]
    options.training_script = sys.executable
    options.no_python, options.module, options.run_path = True, False, False

    if options.rdzv_backend == "c10d" and options.max_restarts and options.nnodes not in _ONE_HOST:
        # A store that outlives an attempt holds the old ranks' addresses, and torchrun never tells
        # a host that joins later where it is.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    _start_relay()
    _outwait_killed_keepers(float(os.environ.pop(HOLD)))
    _outlive_the_store(_parse_rendezvous_config(options.rdzv_conf).get("read_timeout", ""))
    was_preempted = _notice_preemption()
    try:
        # A scheduler may have asked torchrun for an error file of its own.
        asked = "TORCHELASTIC_ERROR_FILE" in os.environ
        (record(torchrun.run) if asked else torchrun.run)(options)
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        if "rankwatch: " not in str(failure.message):
            # With no verdict above it, torchrun's table is all there is to go by.
            print(str(error).replace(sys.executable, script, 1), file=sys.stderr)
        sys.exit(1)
    except api.SignalException as error:
        sys.exit(PREEMPTED if was_preempted() else f"rankwatch: stopped by {error.sigval.name}")


def _notice_preemption() -> Callable[[], bool]:
    """Keeps torchrun from restarting a job that has saved and stopped."""
    latest: list[Any] = []

    def preempted() -> list[bool]:
        """For each keeper. One that passes on a script's own 143 has written an error file."""
        return [
            it.proc.poll() == PREEMPTED and not os.path.isfile(context.error_files[rank])
            for context in latest
            for rank, it in context.subprocess_handlers.items()
        ]

    @wrap(api.SubprocessContext, "_poll")
    def poll(real: Any, context: Any) -> Any:
        if os.environ.get("RANKWATCH_STATE_DIR"):
            latest[:] = [context]
        if not any(preempted()):
            result = real(context)
            if not any(preempted()):
                return result
        if all(it.proc.poll() is not None for it in context.subprocess_handlers.values()):
            sys.exit(PREEMPTED)
        return None

    return lambda: any(preempted())


def _outwait_killed_keepers(seconds: float) -> None:
    """Gives the other ranks their grace when a keeper is killed, and so cannot hold torchrun."""
    since: dict[int, float] = {}

    @wrap(api.SubprocessContext, "_poll")
    def poll(real: Any, context: Any) -> Any:
        statuses = {rank: it.proc.poll() for rank, it in context.subprocess_handlers.items()}
        # A keeper that passes on its worker's SIGKILL has written an error file first.
        killed = [
            context.subprocess_handlers[rank].proc.pid
            for rank, status in statuses.items()
            if status == -signal.SIGKILL and not os.path.isfile(context.error_files[rank])
        ]
        if killed and None in statuses.values():
            now = time.monotonic()
            if now < since.setdefault(killed[0], now) + seconds:
                return None
        return real(context)


def _outlive_the_store(read_timeout: str) -> None:
    """Ends torchrun if its store's host has vanished and the keepers have gone.

    A wait in the store that times out then waits for the store to confirm that, for as long as
    TCP tries: a quarter of an hour.
    """
    limit = int(read_timeout) if read_timeout.isdecimal() else _READ_TIMEOUT
    keepers: list[Any] = []
    asked_at: list[float] = []

    @wrap(api.SubprocessContext, "_poll")
    def poll(real: Any, context: Any) -> Any:
        keepers[:] = [it.proc for it in context.subprocess_handlers.values()]
        return real(context)

    @wrap(DynamicRendezvousHandler, "num_nodes_waiting")
    def ask(real: Any, handler: Any) -> Any:
        asked_at.append(time.monotonic())
        try:
            return real(handler)
        finally:
            asked_at.clear()

    def watch() -> None:
        while True:
            time.sleep(1)
            stuck = any(time.monotonic() > since + limit for since in asked_at)
            if stuck and None not in (statuses := [keeper.poll() for keeper in keepers]):
                say(f"torchrun's store has not answered for {limit} s, and all ranks have ended")
                os._exit(1 if any(statuses) else 0)

    threading.Thread(target=watch, name="rankwatch-store", daemon=True).start()


def _start_relay() -> None:
    """Prints for the keepers, whose own output torchrun may filter or send to files."""
    name = f"rankwatch-{uuid.uuid4().hex}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen()
    os.environ[RELAY] = name

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as sender:
                credentials = sender.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("3I", credentials)[1] == os.geteuid():
                    with sender.makefile("rb") as text, open(2, "wb", closefd=False) as stderr:
                        stderr.write(text.read())

    threading.Thread(target=serve, name="rankwatch-relay", daemon=True).start()
