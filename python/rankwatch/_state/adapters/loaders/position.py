"""Where an epoch's data stands, and how a new process gets there."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ...._runtime import api
from .. import generators
from .parts import OwnGenerators, get_states, set_states

#: The global generators, and the loaders' own by their paths.
RngStates = tuple[dict[str, Any], dict[str, Any]]


class Position:
    """Made just before an epoch's iterator is.

    Making the iterator and taking the first batch may draw the order. Taking a batch may load
    the one after it, with whatever that draws. So the generators are noted at those moments.
    """

    def __init__(
        self, loaders: Iterable[Any], taken: int = 0, own: OwnGenerators | None = None
    ) -> None:
        self.loaders, self.taken = list(loaders), taken
        numbered = {str(number): loader for number, loader in enumerate(self.loaders)}
        self._own = own or OwnGenerators(numbered)
        self._moments = {"opened": self.rng_states()}

    def rng_states(self) -> RngStates:
        return generators.take(), get_states(self._own.found())

    def put_back(self, rng_states: RngStates) -> None:
        generators.put_back(rng_states[0])
        set_states(self._own.found(), rng_states[1])

    def count(self, before: RngStates) -> None:
        """A batch has been taken, with the generators as they were `before`."""
        self._moments.setdefault("first", before)
        self._moments["last"] = before
        self.taken += 1

    @property
    def opened(self) -> RngStates:
        return self._moments["opened"]

    def past(self) -> dict[str, RngStates]:
        return dict(self._moments)

    def moments(self) -> dict[str, RngStates]:
        return {**self._moments, "now": self.rng_states()}

    def replay(
        self,
        open_epoch: Callable[[], Iterator[Any]],
        taken: int,
        moments: dict[str, RngStates] | None,
    ) -> Iterator[Any]:
        """A new iterator, past `taken` batches. A job of another size has no `moments`."""
        moments = dict(moments or self.moments())
        now = moments.pop("now")
        self.taken, self._moments = taken, moments

        def recall(moment: str) -> None:
            if moment in moments:
                self.put_back(moments[moment])

        def skip(count: int) -> None:
            for _ in range(count):
                next(iterator, None)

        with api.phase("skip the batches that are done", "never"):
            recall("opened")
            iterator = open_epoch()
            recall("first")
            with _loading_once(self.loaders):
                skip(taken - 1)
            recall("last")
            skip(min(taken, 1))
        self.put_back(now)
        return iterator


@contextlib.contextmanager
def _loading_once(loaders: list[Any]) -> Iterator[None]:
    """One batch stands in for all that this process would load only to drop them.

    Workers do load theirs, since nothing else brings their generators to the same place.
    """
    real, process = _MapDatasetFetcher.fetch, os.getpid()
    datasets = {id(getattr(loader, "dataset", None)) for loader in loaders}
    batches: dict[int, Any] = {}

    def fetch(fetcher: Any, indices: Any) -> Any:
        if os.getpid() != process or id(fetcher.dataset) not in datasets:
            return real(fetcher, indices)
        if id(fetcher.dataset) not in batches:
            batches[id(fetcher.dataset)] = real(fetcher, indices)
        return batches[id(fetcher.dataset)]

    _MapDatasetFetcher.fetch = fetch
    try:
        yield
    finally:
        _MapDatasetFetcher.fetch = real
