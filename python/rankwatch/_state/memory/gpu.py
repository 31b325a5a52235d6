"""Copies GPU tensors to the host while the next step runs.

One kernel on the script's stream checks them, digests them, and copies them to a staging buffer,
which fixes their values. The copy thread, a thread in Rust, takes them from there to the host, and
seals the slot if they were finite. The script waits for none of that, unless the commit has frozen
tensors: those are not staged, so it waits until they are known to be unchanged or have been copied.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import _native
from ..._util.warn import warn_once
from .finite import Span
from .layout import Block
from .staging import Staging


class Target(NamedTuple):
    descriptor: int
    #: Its number, if it is one.
    gpu_slot: int | None
    #: The part of the slot that has the GPU's tensors.
    own: tuple[int, int]
    digests_at: int
    seal: int
    pool: _native.Pool | None
    blocks: list[Block]
    #: Of each block that is not frozen.
    versions: int
    #: Where the slot lists them.
    list: tuple[int, int]


class Copier:
    def __init__(
        self,
        device: Any,
        slots: list[int],
        pool: _native.Pool | None,
        spares_memory: bool,
        has_trained: bool,
    ) -> None:
        self.device = device
        with self.context():
            self._copy_thread = thread = _native.CopyThread()
        self.wait, self.take_counts = thread.wait, thread.take_counts
        self.load, self.copy_time = thread.load, thread.copy_time
        self._offloads_to: tuple[list[int], _native.Pool | None] | None = slots, pool
        self.can_scan = self._copy_thread.can_scan()
        if not self.can_scan:
            warn_once(
                "the CUDA driver cannot compile rankwatch's check for NaNs, so each commit waits "
                "for the GPU. Check that libnvidia-ptxjitcompiler is installed."
            )
        self._staging = (
            Staging(device, has_trained) if self.can_scan and not spares_memory else None
        )

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Binds the device's context to this thread, for calls that go past torch."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()
            yield

    def serve_offloads(self) -> None:
        if self._offloads_to is not None:
            with self.context():
                self._copy_thread.serve_offloads(*self._offloads_to)
            self._offloads_to = None

    def send(
        self, target: Target, size: int, stored: list[tuple[int, int, int]], checked: list[Span]
    ) -> list[int]:
        """Queues the work on the current stream. Returns the blocks' digests, if any is frozen."""
        if error := self._copy_thread.refusal():
            warn_once(
                f"CUDA cannot pin the memory for snapshots (error {error}), so commits are slow. "
                "Check `ulimit -l`."
            )
        staging = self._staging if target.gpu_slot is None else None
        with self.context():
            stream = torch.cuda.current_stream().cuda_stream
            try:
                buffer = staging.begin(size) if staging else None
                return self._copy_thread.send(stream, buffer, target, stored, checked)
            finally:
                if staging:
                    staging.end()

    def release(self) -> None:
        """Frees the staging buffer."""
        if self._staging is not None:
            with self.context():
                self._staging.release()

    def unpin(self, descriptor: int) -> None:
        with self.context():
            self._copy_thread.unpin(descriptor)
