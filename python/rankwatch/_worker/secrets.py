"""Follows the script's variables, so that the secret ones are masked wherever they turn up."""

import os
from typing import Any

from .. import _native
from .._util.patching import wrap


def install() -> None:
    for name, value in os.environ.items():
        _native.note_variable(name, value)

    # Each change of `os.environ` comes through here.
    @wrap(os, "putenv")
    def putenv(real: Any, name: Any, value: Any, /) -> None:
        real(name, value)
        _native.note_variable(os.fsdecode(name), os.fsdecode(value))
