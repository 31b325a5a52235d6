"""Frames and exceptions as plain data for the keeper."""

import os
import traceback
from collections.abc import Iterable
from types import FrameType

Stack = list[tuple[str, int, str]]
Raised = tuple[str, str, Stack]

_DEEPEST = 100
_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _describe(frames: Iterable[tuple[FrameType, int | None]]) -> Stack:
    places = ((frame.f_code, line or 0) for frame, line in frames)
    return [
        (encodable(code.co_filename), line, encodable(code.co_name))
        for code, line in places
        if not code.co_filename.startswith(_OURS)
    ][-_DEEPEST:]


def outside(frame: FrameType | None) -> FrameType | None:
    """The frame that was running when rankwatch's own code took over."""
    found = frame
    while frame is not None:
        if frame.f_code.co_name in ("on_signal", "new_fault", "look") and (
            frame.f_code.co_filename.startswith(_OURS)
        ):
            found = frame.f_back
        frame = frame.f_back
    return found


def is_in_backward(frame: FrameType) -> bool:
    """Whether it has called autograd's engine, which may do the work on another thread."""
    return frame.f_code.co_name == "_engine_run_backward"


def of_frame(frame: FrameType | None) -> Stack:
    return _describe(reversed(list(traceback.walk_stack(frame)))) if frame else []


def of_exception(error: BaseException) -> Raised:
    try:
        text = str(error)
    except Exception:
        text = "<the exception cannot be printed>"
    # An exception that is still in flight has not yet passed through the outer frames.
    trace = error.__traceback__
    callers = of_frame(trace.tb_frame.f_back) if trace else []
    return type(error).__name__, encodable(text), callers + _describe(traceback.walk_tb(trace))


def mentions_cuda(text: str) -> bool:
    return any(word in text.upper() for word in ("CUDA", "CUDNN", "CUBLAS", "NCCL"))
