"""What the native side calls, with the GIL held."""

import sys

from ._callbacks import run as run_callbacks
from ._delivery import deliver, new_fault, tell_in_flight
from ._stack_sample import look

__all__ = ["apply_timeouts", "deliver", "look", "new_fault", "run_callbacks", "tell_in_flight"]


def apply_timeouts() -> None:
    if world := sys.modules.get("rankwatch._torch.world"):
        world.apply_timeouts()
