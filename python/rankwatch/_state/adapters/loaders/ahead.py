"""A script that takes one batch above its loop, to look at it or to stay a batch ahead.

A resume runs that line again. It must not use up a batch, and gets the one that was taken last.
"""

from typing import Any

from . import sites
from .sites import Call


class Ahead:
    def __init__(self, first: Call) -> None:
        self.first = first
        self._last: tuple[sites.Places, Any] | None = None

    def note(self, batch: Any) -> None:
        self._last = sites.places(), batch

    def record(self, commit: Call) -> dict[str, Any]:
        """Nothing if the loop fetches below its commit: the first line then does that for it."""
        if self._last is None or commit.depth <= self.first.depth:
            return {}
        places, batch = self._last
        for asked, committing in zip(places, sites.places(), strict=False):
            if asked != committing:
                is_above = asked[0] is committing[0] and asked[1] < committing[1]
                return {"ahead": (self.first.site, batch)} if is_above else {}
        return {}
