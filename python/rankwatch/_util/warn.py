"""Warnings that a script's filters can neither hide nor turn into errors."""

import contextlib
import os
import sys
from typing import NoReturn

from .. import _native

_given: set[str] = set()


def warn_once(text: str, *, on_each_rank: bool = False) -> None:
    """By default, only a host's first rank says what is true of all."""
    if text not in _given and (on_each_rank or os.environ.get("LOCAL_RANK", "0") == "0"):
        _given.add(text)
        say(f"warning: {text}")


def fail(message: str) -> NoReturn:
    """Ends a command that was used wrongly."""
    say(f"error: {message}")
    sys.exit(2)


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"rankwatch: {mask(text)}\n".encode())


def mask(text: str) -> str:
    """The text with no passwords or tokens, and nothing that cannot be encoded."""
    return _native.mask(text.encode(errors="replace").decode())
