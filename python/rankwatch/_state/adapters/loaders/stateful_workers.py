"""Adds the generators of a StatefulDataLoader's workers to the states that they report."""

import contextlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from .parts import OwnGenerators, get_states, set_states
from .workers import loop_variables


class _WorkerId(int):
    """The one field of a worker's state that torchdata passes on untouched."""

    generators: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Only on its way from a worker, so that a checkpoint holds a plain number.
        if data.get_worker_info() is None:
            return int, (int(self),)
        return _WorkerId, (int(self),), vars(self)

    def __deepcopy__(self, memo: Any) -> "_WorkerId":
        return self


class _Start:
    """A `worker_init_fn` around the script's own."""

    def __init__(self, own: Any, states: list[bytes | None]) -> None:
        self._own, self._states = own, states

    def __call__(self, number: int) -> None:
        if self._own is not None:
            self._own(number)
        loop = loop_variables()
        root = types.SimpleNamespace(dataset=loop["dataset"], collate_fn=loop["collate_fn"])
        own = OwnGenerators({"0": root})
        state = self._states[number] if number < len(self._states) else None
        if state is not None and not _is_replayed(loop["worker_state"]):
            set_states(own.with_global(), pickle.loads(state))
        module: Any = sys.modules["torchdata.stateful_dataloader.worker"]
        make = module._make_state_dict

        def make_state_dict(worker: int, *arguments: Any, **keywords: Any) -> Any:
            marked = _WorkerId(worker)
            marked.generators = pickle.dumps(get_states(own.with_global()))
            return make(marked, *arguments, **keywords)

        module._make_state_dict = make_state_dict


def _is_replayed(state: Any) -> bool:
    """torchdata reads a stream that has no state again from its start."""
    stream = state and state["fetcher_state"]
    return bool(stream and stream["dataset_iter_state"] is None and state["dataset_state"] is None)


@contextlib.contextmanager
def reporting(loader: Any, states: list[bytes | None]) -> Iterator[None]:
    """Workers that start meanwhile take on `states`, and report their own."""
    own = loader.worker_init_fn
    if loader.num_workers:
        loader.worker_init_fn = _Start(own._own if isinstance(own, _Start) else own, states)
    try:
        yield
    finally:
        loader.worker_init_fn = own


def generators_of(iterator: Any) -> list[bytes | None]:
    workers = getattr(iterator, "_snapshot", {}).get("_worker_snapshots", {})
    return [getattr(state["worker_id"], "generators", None) for state in workers.values()]
