"""Warnings that a script's filters can neither hide nor turn into errors."""

import contextlib
import os

_given: set[str] = set()


def warn_once(text: str, *, on_each_rank: bool = False) -> None:
    """By default, only a host's first rank says what is true of all."""
    if text not in _given and (on_each_rank or os.environ.get("LOCAL_RANK", "0") == "0"):
        _given.add(text)
        say(f"warning: {text}")


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"rankwatch: {text}\n".encode(errors="replace"))
