"""Writes commits into the keeper's memory, and resumes from them."""

import gc
import mmap
import operator
import pickle
import threading
from typing import Any, NamedTuple

import torch

from . import buckets, generators, gpu, memory, objects, resume, shards
from .errors import Misfit, StateError, one_line
from .layout import HEADER, SEAL_SIZE, Contents, Layout, round_up
from .skeleton import Packer, Unpacker
from .tables import Tables

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)
_DEVICE = operator.itemgetter(3)
_FENCE = threading.Lock()


class Captured(NamedTuple):
    """The tensors are the script's own, so it must not run before they are written."""

    layout: Layout
    tensors: list[Any]
    pickles: bytes


class Writer:
    """`given` is what State was called with, before any resume.

    It tells a keyword that the script has assigned to from one whose object it changes in place.
    """

    def __init__(
        self, descriptors: list[int], origin: str, given: dict[str, Any] | None = None
    ) -> None:
        #: Whether the last captured commit's write goes on after `write` returns.
        self.is_overlapped = False
        #: The bytes in the last captured commit.
        self.size = 0
        self._descriptors, self._origin, self._given = descriptors, origin, given
        self._layout = Layout([], origin)
        self._placings = shards.Placings()
        self._tables = Tables(self._placings)
        self._buckets = buckets.Recorder()
        self._capacity = 0
        self._slots: dict[int, _Slot] = {}
        self._copier: gpu.Copier | None = None

    def capture(self, values: dict[str, Any]) -> Captured:
        # The collector would take the many short-lived objects for old ones, and then walk the
        # whole heap every hundred commits or so.
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return self._capture(values)
        finally:
            if was_enabled:
                gc.enable()

    def _capture(self, values: dict[str, Any]) -> Captured:
        orders = self._buckets.orders(values)
        described = {name: objects.describe(value) for name, value in values.items()}
        try:
            packer = self._tables.pack(values, described)
            packer.dump(described)
        except _UNPICKLABLE:
            self._blame(described)
            raise
        given = values if self._given is None else self._given
        context = {
            "keywords": list(given),
            "rebound": [it for it in values if it not in given or given[it] is not values[it]],
            "buckets": orders,
            "generators": generators.take(set(map(_DEVICE, packer.forms))),
        }
        packer.dump(context)
        if packer.forms != self._layout.forms:
            self._layout = Layout(packer.forms, self._origin)
        layout, pickles = self._layout, packer.buffer.getvalue()
        self.is_overlapped = layout.gpu is not None
        self.size = layout.end + len(layout.table) + len(pickles)
        return Captured(layout, packer.tensors, pickles)

    def _blame(self, described: dict[str, Any]) -> None:
        for name, value in described.items():
            try:
                Packer(self._placings).dump(value)
            except _UNPICKLABLE as error:
                raise TypeError(
                    f"State cannot keep {name}, which cannot be pickled ({one_line(error)}). "
                    "Give it state_dict and load_state_dict methods, or leave it out."
                ) from error

    def write(self, captured: Captured, slot: int, seal: int) -> None:
        layout, tensors, pickles = captured
        descriptor = self._descriptors[slot]
        self._reserve(layout.end + len(layout.table) + len(pickles))
        self.finish()
        # Cached views made in this mode work under any mode that the script is in.
        with torch.inference_mode():
            if slot not in self._slots:
                self._slots[slot] = _Slot(descriptor, self._capacity)
            host = self._slots[slot]
            host.seal(0)
            if layout.gpu is None:
                host.fill(captured)
                host.seal(seal)
                return
            if self._copier is None or self._copier.device != layout.gpu:
                self._copier = gpu.Copier(layout.gpu)
            # The GPU starts first, so that an idle one does not wait for the host's part.
            self._copier.stage(tensors, layout, descriptor)
            host.fill(captured)
            self._copier.send(layout, descriptor, seal)

    def finish(self) -> None:
        """Waits until the last write is whole, or has failed with the CUDA context."""
        if self._copier is not None:
            self._copier.wait()

    def _reserve(self, size: int) -> None:
        """All slots at once, so that too little memory shows at the first commit."""
        if size > self._capacity:
            capacity = round_up(size, gpu.GROWTH)
            memory.grow(self._descriptors, capacity)
            self._capacity = capacity
            self._slots.clear()


class _Slot:
    """The host's side of a slot."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._memory = mmap.mmap(descriptor, size)
        self._seal = memoryview(self._memory)[:SEAL_SIZE].cast("Q")
        self._layout: Layout | None = None
        self._views: list[Any] = []

    def seal(self, seal: int) -> None:
        # On Arm a plain store could be seen ahead of the data. Taking a lock after releasing
        # it orders the two.
        with _FENCE:
            pass
        with _FENCE:
            self._seal[0] = seal

    def fill(self, captured: Captured) -> None:
        layout, tensors, pickles = captured
        start = layout.end + len(layout.table)
        if layout is not self._layout:
            self._layout = None
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            self._views = [layout.places[it].within(whole) for it in layout.on_host]
            self._memory[layout.end : start] = layout.table
            self._layout = layout
        torch._foreach_copy_(self._views, [tensors[it] for it in layout.on_host])
        self._memory[start : start + len(pickles)] = pickles
        HEADER.pack_into(self._memory, SEAL_SIZE, layout.end, len(layout.table), len(pickles))


class _Source:
    def __init__(self, contents: Contents, live: resume.Live) -> None:
        self._contents, self._live = contents, live

    def tensor(self, number: int) -> Any:
        return self._contents.view(number).to(self._contents.places[number].device, copy=True)

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        local = self.tensor(local) if isinstance(local, int) else local
        mesh = self._live.meshes.nearest(placing)
        return shards.join(local, placing, mesh, shards.placements_of(placing))


def restore(descriptor: int, values: dict[str, Any]) -> str:
    """Loads the slot's commit into `values`, and returns the save that its job began from."""
    contents = Contents(descriptor)
    try:
        unpacker = Unpacker(contents.pickles, _Source(contents, resume.Live(values)))
        saved, context = unpacker.load(), unpacker.load()
        resume.check_keywords(values, saved, context)
        resume.apply(values, saved, context, {torch.device(it.device) for it in contents.places})
    except Misfit as misfit:
        raise StateError(
            f"the last commit does not fit this State: {misfit}. After a restart, the script must "
            "give State the same kinds of object as before."
        ) from misfit.__cause__
    return contents.origin
