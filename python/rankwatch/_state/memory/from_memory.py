"""Loads a commit from the keeper's memory."""

from typing import Any

import torch

from ..._util import collector
from ..errors import MismatchError, StateError
from ..serialize import shards
from ..serialize.skeleton import Unpacker
from ..values import resume
from .contents import Contents


class _Source:
    def __init__(self, tensors: list[Any], live: resume.Live) -> None:
        self._tensors, self._live = tensors, live

    def given(self, name: tuple[Any, ...]) -> Any:
        return self._live.linked(name)

    def tensor(self, number: int) -> Any:
        return self._tensors[number]

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        local = self.tensor(local) if isinstance(local, int) else local
        mesh = self._live.meshes.nearest(placing)
        return shards.join(local, placing, mesh, shards.placements_of(placing))


class Unpacked:
    """A slot's commit has been read, and the script's values are still as they were."""

    def __init__(
        self, contents: Contents, values: dict[str, Any], may_have_moved: bool = False
    ) -> None:
        """A rank that `may_have_moved` to another host may have another GPU there."""
        self._live = resume.Live(values)
        self.origin = contents.origin
        choose = self._live.device_like if may_have_moved else torch.device
        devices = {name: choose(name) for name in {place.device for place in contents.places}}
        # Only a tensor tells which GPU a device with no index is.
        self._devices = {
            torch.empty(0, device=device).device if device.index is None else device
            for device in devices.values()
        }
        source = _Source(contents.copies(devices), self._live)
        self._saved, self.context = Unpacker(contents.pickles, source).read()

    def load(self, review: resume.Review) -> None:
        resume.check_keywords(self._live.values, self._saved, self.context)
        review(self._saved, self.context)
        resume.apply(self._live, self._saved, self.context, self._devices)


@collector.paused()
def load(contents: Contents, values: dict[str, Any], review: resume.Review) -> str:
    """Loads the slot's commit into `values`, and returns the origin of its job."""
    try:
        unpacked = Unpacked(contents, values)
        unpacked.load(review)
    except MismatchError as mismatch:
        raise StateError(
            f"the last commit does not fit this State: {mismatch}. After a restart, the script "
            "must give State the same kinds of object as before."
        ) from mismatch.__cause__
    return unpacked.origin
