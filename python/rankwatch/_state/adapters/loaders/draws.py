"""What a sampler or an in-process stream draws in mid-epoch, between the script's own draws."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .parts import OwnGenerators, get_states, set_state, set_states

#: For a call's number, the generators that it drew from and that others had moved before it.
Log = dict[int, dict[str, bytes]]

#: Each entry adds up to 10 kB to every commit.
_LONGEST_LOG = 2000


class _Thread(threading.local):
    draws: "Draws | None" = None


#: Set while this thread is inside the iterator of a loader that is in the State.
current = _Thread()


class Draws:
    """Of one epoch. It repeats the first `calls` from the `log`, and records later ones."""

    def __init__(
        self, own: OwnGenerators, log: Log | None = None, calls: int = 0, is_needed: bool = True
    ) -> None:
        self.log = {number: dict(states) for number, states in (log or {}).items()}
        self.calls, self.is_needed = 0, is_needed
        self._own, self._repeats = own, calls
        #: Each generator as the last call that drew from it left it.
        self._left: dict[str, bytes] = {}

    @property
    def is_full(self) -> bool:
        return len(self.log) > _LONGEST_LOG

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer, current.draws = current.draws, self
        try:
            yield
        finally:
            current.draws = outer

    def stop_repeating(self) -> None:
        self._repeats = 0

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        number, found = self.calls, self._own.with_global()
        self.calls += 1
        before = outer = get_states(found)
        if number < self._repeats:
            set_states(found, self._left | self.log.get(number, {}))
            before = get_states(found)
        try:
            return function(*arguments)
        finally:
            for path, after in get_states(found).items():
                if after != before[path]:
                    if before[path] != self._left.get(path) and not self.is_full:
                        self.log.setdefault(number, {})[path] = before[path]
                    self._left[path] = after
                elif after != outer[path]:  # This call had no use for it.
                    set_state(found[path], outer[path])
