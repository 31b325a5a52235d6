"""What the native side calls, with the GIL held."""

from . import events
from .callbacks import run as run_callbacks
from .delivery import deliver, new_fault, tell_in_flight
from .profile import sample as profile
from .stack_sample import look

__all__ = [
    "apply_timeouts",
    "deliver",
    "look",
    "new_fault",
    "profile",
    "read_endpoints",
    "run_callbacks",
    "tell_in_flight",
]


def apply_timeouts() -> None:
    for listener in events.timeouts_changed:
        listener()


def read_endpoints() -> None:
    for listener in events.endpoints_wanted:
        listener()
