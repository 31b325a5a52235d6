"""Keeps a State from reading a state folder that another job still writes to."""

from ... import _native
from ..errors import StateError

#: Between two waits, signal handlers run and a ``Fault`` can be raised.
_PAUSE = 0.05


def await_turn() -> None:
    """Called once the keeper has been told of the State."""
    while (refusal := _native.await_state_dir(_PAUSE)) is None:
        pass
    if refusal:
        raise StateError(refusal)
