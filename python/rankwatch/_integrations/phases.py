"""Saving and evaluation as phases."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

from .. import _native
from .._runtime import api, delivery, taint

Timeout = str | float | timedelta | None

#: How long others wait for a save, or for one batch of an evaluation.
TIMEOUT = "1h"


class Phase:
    """A phase whose time starts anew at each sign of progress, so a long one is no fault."""

    def __init__(self, name: str, timeout: Timeout) -> None:
        self._name, self._timeout = name, timeout
        self._open = contextlib.ExitStack()
        self._is_open = False

    def enter(self) -> None:
        # The new one comes first, so that the rank is never without its excuse.
        with self._open.pop_all():
            self._open.enter_context(api.phase(self._name, self._timeout))
        self._is_open = True

    def renew(self) -> None:
        if self._is_open:
            self.enter()

    def leave(self) -> None:
        self._is_open = False
        self._open.close()

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        is_nested = self._is_open
        self.enter()
        try:
            yield
        finally:
            if not is_nested:
                self.leave()


def checked(timeout: Timeout) -> Timeout:
    """A bad limit fails where the callback is made, and not at the first save."""
    with api.phase("", timeout):
        return timeout


def refuse_if_tainted(what: str) -> None:
    """Before a framework clears the way for its files, which the guard on writers comes after."""
    if _native.is_watched() and taint.is_tainted():
        delivery.raise_fault(
            f"{what} refuses to write weights, because a fault may have left garbage in them. "
            "To write them anyway, call fault.allow_saving() first."
        )
