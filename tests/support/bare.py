"""A worker that joins a job with no torch, so that hundreds of them fit on a small machine."""

import json
import os
import signal
import sys
import time
import types
from pathlib import Path

import rankwatch
from rankwatch import _native

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
folder = Path(os.environ["KIT_FOLDER"])

# ruff: noqa: F401

sys.modules["torch"] = types.ModuleType("torch")
sys.modules["torch.distributed"] = types.SimpleNamespace(DistBackendError=RuntimeError)


def note(event, **details):
    line = json.dumps({"event": event, "rank": rank, "at": time.time(), **details})
    with open(folder / "notes", "a") as notes:
        notes.write(line + "\n")


class Store:
    """A file for each key."""

    requests = 0

    def _file(self, key):
        self.requests += 1
        return folder / key.replace("/", "-")

    def set(self, key, value):
        draft = folder / f"draft-{rank}"
        draft.write_bytes(value)
        draft.rename(self._file(key))

    def get(self, key):
        return self._file(key).read_bytes()

    def check(self, keys):
        return all(self._file(key).exists() for key in keys)


def serve():
    """Joins, and exits on SIGUSR1 or once it has noted a fault."""
    from rankwatch import Fault
    from rankwatch._torch import peers

    @rankwatch.on_fault
    def heard(fault):
        note("fault", kind=fault.kind, culprits=fault.culprits, report=str(fault.report))
        note("handled")
        os.kill(os.getpid(), signal.SIGUSR1)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.signal(signal.SIGUSR1, lambda *_: None)
    store = Store()
    peers.join(store, rank, size)
    note("pid", worker=os.getpid(), keeper=os.getppid(), requests=store.requests)
    while not (signal.sigtimedwait([signal.SIGUSR1], 1) or _native.fault_is_open()):
        pass
