"""Wraps an object's methods for a while."""

import contextlib
from collections.abc import Callable
from typing import Any

from .._util.patching import wrap


class Overrides(contextlib.ExitStack):
    """Closing it brings the real methods back."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the real method first."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(vars(owner).pop, name, None)
        wrap(owner, name)(wrapper)
