"""Ends a worker that a restart is waiting for, once its script and its exit handlers have run.

Taking torch apart would cost more time than all the rest of the restart.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import itertools
import os
import sys
import weakref
from typing import NoReturn


def spare_torch() -> None:
    """Called before the exit handlers, and drops those of torch's that only take time."""
    # It would wait for the compile pool's own Python to wind down. The keeper ends that pool.
    compiler = sys.modules.get("torch._inductor.async_compile")
    if shut_down := getattr(compiler, "shutdown_compile_workers", None):
        atexit.unregister(shut_down)
    unregister = getattr(sys.modules.get("torch.library"), "_del_library", None)
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (details := finalizer.peek()) and details[1] is unregister:
            finalizer.atexit = False


def leave(status: int) -> NoReturn:
    kinds: list[type] = [io.IOBase.__base__ or io.IOBase]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    objects = gc.get_objects()
    files = list(itertools.compress(objects, map(set(kinds).__contains__, map(type, objects))))
    # Text goes into files such as gzip's, which add a last block as they close, and then to disk.
    wrappers = [file for file in files if type(file).__module__ not in ("_io", "io")]
    files += [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for method, group in (("flush", files), ("close", wrappers), ("flush", files)):
        for file in group:
            # Another thread may be reading it, and hold its lock for ever.
            with contextlib.suppress(Exception):
                if file.writable():
                    getattr(file, method)()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)
