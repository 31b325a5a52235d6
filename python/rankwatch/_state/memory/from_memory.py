"""Loads a commit from the keeper's memory."""

from typing import Any

import torch

from ..errors import MismatchError, StateError
from ..serialize import shards
from ..serialize.skeleton import Unpacker
from ..values import resume
from .layout import Contents


class _Source:
    def __init__(self, contents: Contents, live: resume.Live) -> None:
        self._contents, self._live = contents, live

    def given(self, name: tuple[Any, ...]) -> Any:
        return self._live.linked(name)

    def tensor(self, number: int) -> Any:
        return self._contents.view(number).to(self._contents.places[number].device, copy=True)

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        local = self.tensor(local) if isinstance(local, int) else local
        mesh = self._live.meshes.nearest(placing)
        return shards.join(local, placing, mesh, shards.placements_of(placing))


def load(descriptor: int, values: dict[str, Any], review: resume.Review) -> str:
    """Loads the slot's commit into `values`, and returns the save that its job began from."""
    contents = Contents(descriptor)
    try:
        live = resume.Live(values)
        saved, context = Unpacker(contents.pickles, _Source(contents, live)).read()
        resume.check_keywords(values, saved, context)
        review(saved, context)
        resume.apply(
            live, saved, context, {torch.device(place.device) for place in contents.places}
        )
    except MismatchError as mismatch:
        raise StateError(
            f"the last commit does not fit this State: {mismatch}. After a restart, the script "
            "must give State the same kinds of object as before."
        ) from mismatch.__cause__
    return contents.origin
