"""Tells the keeper at which line the script is, so that it can find where a straggler is slow."""

import linecache
import sys
import threading

from .. import _native
from .._util import stacks
from .stack_sample import stack_of


def sample() -> None:
    frames = sys._current_frames()
    frame = frames.get(_native.issuer()) or frames.get(threading.main_thread().ident or 0)
    stack = stack_of(stacks.outside(frame), frames)
    sources = [
        "" if "-packages/" in file else stacks.encodable(linecache.getline(file, line))
        for file, line, _ in stack
    ]
    _native.send_profile_sample(stack, sources)
