"""Sets a worker up, before its script starts."""

import faulthandler
import os
import signal
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from . import _delivery, _errands, _exits, _native, _saving
from ._patching import after_import, wrap
from ._warn import warn_once


def start() -> None:
    socket, ring, dump = map(int, os.environ.pop(_native.DESCRIPTORS).split(","))
    for descriptor in (socket, dump):
        os.set_inheritable(descriptor, False)
    if not faulthandler.is_enabled():
        faulthandler.enable(dump)
    signal.signal(_native.INTERRUPT_SIGNAL, _delivery.on_signal)
    _native.connect(socket, ring, _errands)
    faulthandler.register(_native.DUMP_SIGNAL, dump)

    _delivery.install()
    _exits.install()
    _saving.install()
    after_import("torch.distributed.distributed_c10d", _watch_torch)
    after_import("pdb", _pause_limits_at_the_prompt)
    after_import("pydevd", lambda _: _native.set_debugging(True))
    if not find_spec("torch"):
        warn_once("torch is not installed, so no collective is watched: install PyTorch 2.8+")


def _watch_torch(c10d: ModuleType) -> None:
    from ._torch import lifecycle

    lifecycle.install(c10d)


def _pause_limits_at_the_prompt(pdb: ModuleType) -> None:
    @wrap(pdb.Pdb, "interaction")
    def interaction(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        _native.set_debugging(True)
        try:
            return real(*args, **kwargs)
        finally:
            _native.set_debugging(False)
