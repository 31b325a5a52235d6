"""Resumes a State, and takes each commit from its copy to its count."""

import atexit
import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _native
from .._runtime import delivery, link, preemption, stack_sample, taint
from .._util.warn import warn_once
from . import standby
from .adapters import norms, objects, unreduced
from .adapters.deepspeed import ZeroOptimizer
from .adapters.given import Given
from .adapters.loaders.steps import Steps
from .disk import lock, restore
from .errors import StateError
from .handover import compiled
from .launches import KernelSearch
from .memory import finite, gpu, lag, snapshot
from .memory.contents import Contents
from .replay import Replay
from .start import Start

#: A shorter wait for the count is not worth telling the keeper of.
_BRIEF = 0.01
#: Smaller commits are saved in time on any disk that works.
_WORTH_A_PROBE = 256 << 20
_SAVERS_IMPORTS = ("torch", "torch.distributed.checkpoint", "rankwatch._state.disk.saver")


class Committer:
    def __init__(self, values: dict[str, Any]) -> None:
        """Resumes into `values`."""
        assert link.connection is not None
        self._worker_config, slots = link.connection.worker_config, link.connection.slots
        folder, given = self._worker_config.state_dir, Given(values)
        if folder is not None:
            for module in _SAVERS_IMPORTS:
                link.import_recorder().note(module)
            preemption.watch()
        _native.tell_state_made()
        if folder is not None:
            lock.await_turn()
        self._room = standby.Room() if self._worker_config.wants_standby else None
        pool, pool_memory = link.await_pool()
        last = self._last_commit(slots, pool, pool_memory)
        copier = last.copier if isinstance(last, lag.GpuContents) else None
        self._start = start = Start(values, self._worker_config, last)
        self._writer = snapshot.Writer(
            slots,
            start.name,
            given,
            pool=pool,
            resumed=values,
            spares_gpu_memory=self._worker_config.spares_gpu_memory,
            has_trained=last is not None,
            copier=copier,
        )
        self._origin_id = int.from_bytes(hashlib.sha256(start.name.encode()).digest()[:8], "little")
        self._probes = folder if start.rank == 0 and self._worker_config.epoch is None else None
        self._is_hooked = False
        if copier is not None:
            self._finish_at_exit()
        self._compiled_fd = link.connection.compiled_fd
        self._replay: Replay | None = None
        self._gradients = unreduced.Watch()
        self._gradients.follow(values)
        stack_sample.before_sending[:] = [
            functools.partial(_tell_of_gradients, self._gradients.log)
        ]
        _native.tell_resumed(start.commits)
        self._kernel_search = KernelSearch()

    def _last_commit(
        self, slots: list[int], pool: _native.Pool | None, pool_memory: int | None
    ) -> Contents | None:
        if (slot := self._worker_config.resume) is None:
            return None
        if (descriptor := _native.gpu_slot_descriptor(slot)) is None:
            return Contents(slots[slot], pool_memory)
        make_copier = functools.partial(
            gpu.Copier, slots=slots, pool=pool, spares_memory=False, has_trained=True
        )
        return lag.GpuContents(slot, descriptor, pool_memory, make_copier)

    def follow(self, values: dict[str, Any], steps: Steps) -> None:
        """Once the loaders' ledgers have been resumed too."""
        self._replay = Replay(values, steps)

    def commit(self, values: dict[str, Any]) -> None:
        _raise_any_fault()
        last = written = False
        seal = _native.begin_commit()
        try:
            captured = self._writer.capture(values, self._start.notes())
            _await_count()
            _forget_if_good(self._gradients.log)
            last = _native.is_preempted()
            if (slot := self._writer.choose_slot(captured)) is not None:
                self._writer.write(captured, slot, seal)
                if (sets := self._writer.planner.news(captured.layout)) is not None:
                    _native.tell_replicas(sets)
                if self._room is not None:
                    self._room.note_commit()
                written = True
        except finite.NonFinite as error:
            _native.report_non_finite(error.name, error.sharded)
        except InterruptedError:
            if not _native.fault_is_open():
                raise
        finally:
            # The next bad kernel would spoil a commit that is still being copied.
            waits = last or self._kernel_search.is_on
            _native.end_commit(self._origin_id, waits, last, written, self._writer.lag.wish)
        if written:
            self._gradients.log.note_commit()
        else:
            _native.await_echo()
            _raise_any_fault()
        if waits:
            _await_count(_native.waits_in_commit)
        self._gradients.follow(values)
        self._kernel_search.note_commit()
        if self._worker_config.is_elastic:
            compiled.keep(self._compiled_fd)
        if self._replay is not None:
            self._replay.note_commit()
        if self._writer.is_overlapped and not self._is_hooked:
            self._hook(values)
        if self._probes is not None and self._writer.size >= _WORTH_A_PROBE:
            self._probe(self._probes)

    def close(self) -> None:
        """After the last commit, so that the values and the copy's buffers can be freed."""
        _finish_copy(self._writer)
        atexit.unregister(_finish_copy)
        if _native.is_watched() and not _native.fault_is_open():
            self._writer.release()
            # The trainer must not go on to save weights that the GPU has just found bad.
            _native.await_echo()
            _raise_any_fault()

    def _finish_at_exit(self) -> None:
        """Ahead of all that has been registered so far."""
        atexit.unregister(_finish_copy)
        atexit.register(_finish_copy, self._writer)

    def _hook(self, values: dict[str, Any]) -> None:
        """A GPU's copy ends after `commit()` has returned."""
        self._is_hooked = True
        self._finish_at_exit()
        for value in values.values():
            for candidate in (value, *objects.children(value).values()):
                if isinstance(candidate, ZeroOptimizer):
                    candidate = candidate.optimizer
                # Accelerate's wrapper is an Optimizer that takes no hooks.
                is_optimizer = isinstance(candidate, torch.optim.Optimizer)
                if is_optimizer and "_optimizer_step_pre_hooks" in vars(candidate):
                    candidate.register_step_pre_hook(_before_step)

    def _probe(self, folder: Path) -> None:
        self._probes, allowed = None, self._worker_config.seconds_to_save
        with contextlib.suppress(OSError):
            if allowed and (needed := restore.seconds_to_save(folder, self._writer.size)) > allowed:
                warn_once(
                    f"a save to {folder} would take about {needed:.1f} s, and a preempted job may "
                    f"have only {allowed:.1f} s for it: give it more time in the launcher and "
                    "with --grace, or choose a faster --state-dir"
                )


def _raise_any_fault() -> None:
    if _native.fault_is_open() and _native.policy() in ("raise", "teardown"):
        delivery.raise_fault()
    if _native.policy() != "kill" and taint.is_tainted():
        delivery.raise_fault(
            "commit() refuses to keep these values, because a fault may have left garbage in "
            "them. To keep them anyway, call fault.allow_saving() first."
        )


def _await_count(is_wanted: Callable[[], bool] = lambda: True) -> None:
    standing = _native.await_count(_BRIEF)
    if standing == "pending":
        _native.tell_commit_wait(True)
        try:
            while standing == "pending" and is_wanted():
                _raise_any_fault()
                standing = _native.await_count(_BRIEF * 5)
        finally:
            _native.tell_commit_wait(False)
    if standing == "last":
        raise SystemExit(_native.PREEMPTED)
    if standing == "refused":
        raise StateError(
            "the ranks have resumed from different saves, or only some have found one. The "
            "--state-dir must be one folder that all hosts share."
        )


def _forget_if_good(log: norms.Log) -> None:
    if _native.await_count(0) == "good":
        log.note_good_commit()


def _tell_of_gradients(log: norms.Log) -> None:
    if (info := _native.fault_info()) and info[1] == "non_finite" and _native.fault_is_open():
        _forget_if_good(log)
        if seen := log.seen():
            _native.tell_gradients(*seen)


def _before_step(*_: object) -> None:
    """No step may finish before the last commit counts, or a fault could undo two."""
    if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return
    if _native.is_watched():
        _await_count()


def _finish_copy(writer: snapshot.Writer) -> None:
    if _native.is_watched() and not _native.fault_is_open():
        writer.finish()
