"""Lets the layers above hear of what happens here, without being imported from here."""

from collections.abc import Callable

#: A ``Fault`` has been made for the fault of this number, and no handler has seen it yet.
fault_made: list[Callable[[int], None]] = []
#: The native side wants the backends' timeouts set anew.
timeouts_changed: list[Callable[[], None]] = []
#: The keeper wants neighbours' endpoints read in the store. A listener must not block.
endpoints_wanted: list[Callable[[], None]] = []
#: The script has ended, and Python can still run other threads.
exiting: list[Callable[[], None]] = []
#: This process has waited in its State, and is the worker from now on.
standby_takes_over: list[Callable[[], None]] = []
