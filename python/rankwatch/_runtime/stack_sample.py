"""Tells the keeper where the script is, and whether another thread could come to its aid."""

import linecache
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType

from .. import _native
from .._util import stacks

#: Libraries that communicate past the hooks, and whether they do so in GPU kernels.
_FOREIGN = {
    "deep_ep": ("DeepEP", True),
    "pplx_kernels": ("pplx-kernels", True),
    "nvshmem": ("NVSHMEM", True),
    "mpi4py": ("MPI", False),
    "horovod": ("Horovod", False),
}

#: Each may tell the keeper what it must know before the sample, which ends its wait for evidence.
before_sending: list[Callable[[], None]] = []

#: Threads that never make a call, by the function that they run.
_BYSTANDERS = (
    ("multiprocessing/queues.py", "_feed"),
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("tensorboard/summary/writer/event_file_writer.py", "run"),
    ("tqdm/_monitor.py", "run"),
)

_STORE_WAITS = {"wait", "get", "multi_get"}


def handled_in(thread: int) -> BaseException | None:
    """The exception whose ``except`` or ``finally`` block a thread is in."""
    handled: object = sys._current_exceptions().get(thread)
    handled = handled[1] if isinstance(handled, tuple) else handled
    return handled if isinstance(handled, BaseException) else None


def _is_bystander(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name == "_worker" and code.co_filename.endswith("concurrent/futures/thread.py"):
        return True  # An idle thread of a pool, to which nobody is free to give work.
    return any(
        file.endswith(known_file) and function == known_function
        for file, _, function in stacks.of_frame(frame)
        for known_file, known_function in _BYSTANDERS
    )


def _joins(frame: FrameType | None, thread: int) -> bool:
    """Whether a frame waits, with no timeout, for that thread to end."""
    while frame is not None and frame.f_code.co_filename == threading.__file__:
        if frame.f_code.co_name == "join":
            names = frame.f_locals
            return bool(names["self"].ident == thread and names["timeout"] is None)
        frame = frame.f_back
    return False


def _library_of(value: object) -> str:
    module = value.__name__ if type(value) is ModuleType else type(value).__module__
    return str(module).partition(".")[0]


def _objects_named_by(frame: FrameType) -> Iterator[object]:
    """A compiled library leaves no frame, but the line that calls it names one of its objects."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    scope = {**frame.f_globals, **frame.f_locals}
    for path in re.findall(r"[A-Za-z_][\w.]*", line):
        names = scope
        for name in path.split("."):
            yield (value := names.get(name))
            names = getattr(value, "__dict__", {})


def _waits_in_a_store(thread: int, frame: FrameType | None) -> bool:
    """The hooks see a wait in a TCPStore. A FileStore only sleeps and looks again."""
    if _native.waits_in_a_store(thread):
        return True
    store = getattr(sys.modules.get("torch.distributed"), "Store", None)
    if frame is None or store is None:
        return False
    # Reading a long source file would hold `Fault` back. c10d's own waits are on record as calls.
    is_c10d = frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
    if is_c10d or _STORE_WAITS.isdisjoint(frame.f_code.co_names):
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    waits = any(f".{method}(" in line for method in _STORE_WAITS)
    return waits and any(issubclass(type(value), store) for value in _objects_named_by(frame))


def _waits_for_a_loader(frame: FrameType) -> bool:
    return any(
        function == "_get_data" and file.endswith("dataloader.py")
        for file, _, function in stacks.of_frame(frame)
    )


def _foreign_library(frame: FrameType | None) -> str | None:
    if frame is None or not any(name in sys.modules for name in _FOREIGN):
        return None
    libraries = list(map(_library_of, _objects_named_by(frame)))
    while frame is not None:
        libraries.append(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    return next((_FOREIGN[name][0] for name in libraries if name in _FOREIGN), None)


def stack_of(frame: FrameType | None, frames: dict[int, FrameType]) -> stacks.Stack:
    """A GPU's hooks and recomputed layers run on another thread, for which `frame` waits."""
    autograds = (other for thread, other in frames.items() if _native.is_autograds(thread))
    inner = next(autograds, None) if frame and stacks.is_in_backward(frame) else None
    return stacks.of_frame(frame) + stacks.of_frame(stacks.outside(inner))


def look() -> None:
    _native.take_unsampled()
    frames = sys._current_frames()
    issuer = _native.issuer()
    if issuer not in frames:
        issuer = threading.main_thread().ident or 0
    frame = stacks.outside(frames.pop(issuer, None))
    frames.pop(threading.get_ident(), None)
    handled = handled_in(issuer)
    kernels = (name for module, (name, gpu) in _FOREIGN.items() if gpu and module in sys.modules)
    sample = (
        stack_of(frame, frames),
        type(handled).__name__ if handled else None,
        all(_is_bystander(other) or _joins(other, issuer) for other in frames.values()),
        "the store" if _waits_in_a_store(issuer, frame) else _foreign_library(frame),
        next(kernels, None),
        any(map(_waits_for_a_loader, frames.values())),
    )
    # These may let go of the GIL, and the script would then move on.
    for tell in before_sending:
        tell()
    _native.send_stack_sample(*sample)
