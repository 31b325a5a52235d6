"""In the replay of a `cuda_error`, has launches wait for their kernels, and names the bad one."""

import re
import sys
import threading
import traceback
from types import FrameType
from typing import Any

import torch

from .. import _native
from .._util import stacks
from .._util.patching import wrap

_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")


class KernelSearch:
    """Lasts until the commits that the failed step would have made.

    It is on for all ranks alike, though only the culprit's launches wait.
    """

    def __init__(self) -> None:
        replay = _native.replay_config()
        self._commits_left = replay.commits if replay.cuda_error else 0
        if _native.begin_kernel_search(_describe):
            # CUPTI serves one client, and a profiler that it has refused never asks again.
            @wrap(torch.autograd.profiler.profile, "_prepare_trace")
            def prepare_trace(real: Any, /, *args: Any, **kwargs: Any) -> Any:
                _native.end_kernel_search()
                return real(*args, **kwargs)

    @property
    def is_on(self) -> bool:
        return self._commits_left > 0

    def note_commit(self) -> None:
        self._commits_left -= 1
        if not self._commits_left:
            _native.end_kernel_search()


def _describe(mangled: str | None) -> tuple[str, str | None, stacks.Stack]:
    """Runs inside the launch. Gives the kernel in words, its whole name, and the Python stack."""
    name = torch._C._demangle(mangled) if mangled else None
    words = f"the kernel {short_name(name)}" if name else "a CUDA graph"
    frames: list[FrameType | None] = [sys._getframe()]
    if (node := torch._C._current_autograd_node()) is not None:
        words += f" of {node.name()}"
        # A backward pass has a thread of its own, while the script's waits in `backward()`.
        others = sys._current_frames()
        del others[threading.get_ident()]
        frames.insert(0, next(filter(stacks.is_in_backward, others.values()), None))
    generated = {frame.f_code.co_filename for frame in _all(frames) if _is_generated(frame)}
    stack = [place for frame in frames for place in stacks.of_frame(frame)]
    return words, name, [place for place in stack if place[0] not in generated]


def short_name(name: str) -> str:
    """A C++ function's name, without its result, its namespaces and its parameters."""
    bare, count = name, 1
    while count:
        bare, count = _INNERMOST_BRACKETS.subn("", bare)
    return re.split(r"::|\s", bare.strip())[-1] or name


def _all(frames: list[FrameType | None]) -> list[FrameType]:
    return [outer for frame in frames if frame for outer, _ in traceback.walk_stack(frame)]


def _is_generated(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_inductors = module.startswith("torch._inductor.runtime.compile_tasks.")
    return is_inductors or frame.f_code.co_filename.startswith(("<eval_with_key>", "<string>"))
