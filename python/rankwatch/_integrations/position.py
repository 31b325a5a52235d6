"""Where a trainer's epoch stands."""

from collections.abc import Callable, Iterator
from typing import Any

from .._state.adapters.loaders import position
from .._util.warn import warn_once


class Position(position.Position):
    """A trainer makes its iterators itself, so its persistent workers are out of reach."""

    def replay(
        self,
        open_epoch: Callable[[], Iterator[Any]],
        taken: int,
        moments: dict[str, position.RngStates] | None,
    ) -> Iterator[Any]:
        if any(getattr(loader, "persistent_workers", False) for loader in self.loaders):
            warn_once(
                "persistent data-loader workers start afresh, so whatever they draw at random "
                "may differ from an undisturbed run"
            )
        return super().replay(open_epoch, taken, moments)
