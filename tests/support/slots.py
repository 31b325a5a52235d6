"""Commits, resumes and saves with no keeper: memory of the test's own, and forked ranks."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from rankwatch._state.adapters.given import Given
from rankwatch._state.disk import saver
from rankwatch._state.memory import from_memory, snapshot
from rankwatch._state.memory.contents import Contents

from .jobs import TIMEOUT

#: conda-forge's Python has no `os.memfd_create`.
LIBC = ctypes.CDLL(None)


class Slots:
    """One rank's snapshot memory."""

    def __init__(self, given=None, origin=""):
        self.descriptors = [LIBC.memfd_create(b"slot", 1) for _ in range(2)]
        self.writer = snapshot.Writer(self.descriptors, origin, given and Given(given))
        self.count = 0

    @property
    def latest(self):
        return self.descriptors[self.count % 2]

    @property
    def contents(self):
        return Contents(self.latest)

    @property
    def seal(self):
        return int.from_bytes(os.pread(self.latest, 8, 0), "little")

    def commit(self, values, **notes):
        captured = self.writer.capture(values, notes)
        self.count += 1
        self.writer.write(captured, self.count % 2, self.count)
        return self

    def restore(self, values):
        self.writer.finish()
        assert self.seal == self.count
        from_memory.load(self.contents, values, lambda *_: None)
        return values

    def close(self):
        for descriptor in self.descriptors:
            os.close(descriptor)

    def save(self, folder, job="job", name=None, place=None):
        """In a group, it returns on all ranks once the save is there."""
        in_group = dist.is_initialized()
        rank, size = place or ((dist.get_rank(), dist.get_world_size()) if in_group else (0, 1))
        self.writer.finish()
        saver.save(self.contents, folder, rank, size, job, name or str(self.count))
        if in_group:
            dist.barrier()


class Forked:
    """A function that runs in a process of its own."""

    def __init__(self, function, *arguments):
        def main():
            torch.set_num_threads(1)
            try:
                sender.send((function(*arguments), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        context = multiprocessing.get_context("fork")
        self._receiver, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=main)
        # Earlier tests leave garbage, such as a store, whose destructor joins a thread that the
        # child does not have.
        gc.freeze()
        self.process.start()
        gc.unfreeze()
        sender.close()

    def outcome(self):
        """Its result and its traceback. Both are None if it was killed."""
        try:
            assert self._receiver.poll(TIMEOUT), "the process hangs"
            with contextlib.suppress(EOFError):
                return self._receiver.recv()
            return None, None
        finally:
            self.process.join(5)
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.join()


def forked(test):
    """For a test that trains. Where there is a GPU, a process that has done so cannot fork."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        child = Forked(lambda: [test(**fixtures)])
        returned, error = child.outcome()
        assert returned, error or f"it ended with status {child.process.exitcode}"

    return wrapper


def on_ranks(size, function, backend="gloo"):
    """Runs `function(rank)` on each rank of a new group, and returns the results."""

    def main(rank):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
        if backend == "nccl":  # All ranks share one GPU.
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=str(rank))
            torch.cuda.set_device(0)
        store = dist.FileStore(f"{folder}/store", size)
        timeout = timedelta(seconds=TIMEOUT / 2)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        result = function(rank)
        # Stock NCCL can abort a rank whose peer leaves a last collective first.
        store.set(f"done {rank}", "")
        store.wait([f"done {peer}" for peer in range(size)], timeout)
        return [result]

    with tempfile.TemporaryDirectory() as folder:
        children = [Forked(main, rank) for rank in range(size)]
        try:
            outcomes = [child.outcome() for child in children]
        finally:
            for child in children:
                child.kill()
    errors = [
        f"rank {n}: {error or 'killed'}" for n, (result, error) in enumerate(outcomes) if not result
    ]
    if errors:
        raise AssertionError("\n".join(errors))
    return [result for (result,), _ in outcomes]


def assert_same(found, expected):
    """Bit for bit, through dicts and lists."""
    if isinstance(expected, torch.Tensor):
        assert type(found) is type(expected)
        found, expected = (getattr(tensor, "_local_tensor", tensor) for tensor in (found, expected))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert (type(found), len(found)) == (type(expected), len(expected))
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected
