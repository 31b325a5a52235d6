"""Puts rankwatch's hooks in place, and finds the worker a keeper."""

import functools
import os
import socket
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .. import _native
from .._runtime import delivery, events, exits, link, save_guard, sidecar, torch_layers
from .._util.patching import after_import, wrap
from .._util.warn import warn_once
from . import secrets


def start() -> None:
    """For a process that a keeper has started, before its script."""
    prepare()
    if _native.FORK_SERVER in os.environ:
        _start_warm(_inherited(_native.FORK_SERVER))
    else:
        _start_cold(_inherited(_native.SOCKET))


def install() -> None:
    """Watches this process, if no rankwatch command launched it. Options come from variables."""
    sidecar.is_due = link.connection is None
    # The forks of a rank are its data-loader workers.
    if not (sidecar.is_due or _native.is_watched() or sidecar.JOINED in os.environ):
        warn_once(
            "a process that a watched one has forked cannot be watched: "
            "start it with the method `spawn`, or launch with `rankwatch exec -- python SCRIPT`",
            on_each_rank=True,
        )
    prepare()
    if lifecycle := sys.modules.get("rankwatch._torch.lifecycle"):
        lifecycle.adopt()


def _inherited(variable: str) -> socket.socket:
    descriptor = int(os.environ.pop(variable))
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def _start_cold(keeper: socket.socket) -> None:
    if link.connect(keeper).worker_config.followed:
        sys.meta_path.insert(0, link.import_recorder())
    if not find_spec("torch"):
        warn_once("torch is not installed, so no collective is watched: install PyTorch 2.8+")


def _start_warm(keeper: socket.socket) -> None:
    try:
        from .fork_server import import_hook, server, title

        keeper, preloaded = server.serve(keeper, shown := title.Title())
        worker_config = link.connect(keeper).worker_config
        if worker_config.is_standby:
            events.standby_takes_over.append(shown.restore)
        else:
            shown.restore()
        sys.meta_path[:0] = [
            import_hook.ImportHook(preloaded, worker_config.checks_settings),
            link.import_recorder(),
        ]
    except BaseException as error:
        # Neither the fork server nor a worker that nothing watches may go on to run the script.
        warn_once(f"the fork server has failed: {error!r}", on_each_rank=True)
        os._exit(1)


@functools.cache
def prepare() -> None:
    """What is in place before torch is imported. It does nothing until there is a keeper."""
    delivery.install()
    exits.install()
    save_guard.install()
    secrets.install()
    torch_layers.install()
    after_import("torch.distributed.distributed_c10d", _watch_torch)
    after_import("torch._inductor.cpu_vec_isa", _remember_trial_builds)
    after_import("pdb", _pause_limits_at_the_prompt)
    after_import("pydevd", lambda _: _native.set_debugging(True))


def _watch_torch(c10d: ModuleType) -> None:
    from .._torch import lifecycle, shrinking

    lifecycle.install(c10d)
    shrinking.install(c10d)


def _remember_trial_builds(module: ModuleType) -> None:
    from .._runtime import compiler

    compiler.remember_trial_builds(lambda: link.connection and link.import_recorder(), module)


def _pause_limits_at_the_prompt(pdb: ModuleType) -> None:
    @wrap(pdb.Pdb, "interaction")
    def interaction(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        _native.set_debugging(True)
        try:
            return real(*args, **kwargs)
        finally:
            _native.set_debugging(False)
