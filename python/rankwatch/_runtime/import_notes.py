"""A worker's notes of its slow imports, and of what each of them could see."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from types import FrameType, ModuleType
from typing import NamedTuple

#: Libraries that are slow to import, and whose import does nothing that a job would notice.
PACKAGES = frozenset(
    """
    accelerate datasets diffusers lightning lightning_fabric numpy pandas peft pytorch_lightning
    scipy sklearn timm torch torchaudio torchdata torchmetrics torchvision transformers triton trl
    """.split()  # noqa: SIM905
)

#: rankwatch's own slow steps, which a worker takes when it first forms a group or makes a State.
HOOKS = "rankwatch._torch.attach"
_OWN = (HOOKS, "rankwatch._runtime.fault", "rankwatch._torch.world", "rankwatch._state.commits")
#: It is not slow, but whether it comes before torch shows in the keys of the compiler's caches.
MULTIPROCESSING = "multiprocessing"
#: Begins the note of something that a worker has found out about this host.
FACT = "fact:"


class Note(NamedTuple):
    module: str
    #: Where its package was found.
    origin: str
    environ: dict[str, str]
    cwd: str
    cpus: list[int]
    path: list[str]


def package_of(module: str) -> str:
    return module.partition(".")[0]


def origin_of(package: str) -> str:
    """Where ``sys.path`` leads to now. Empty if a finder of its own provides the package."""
    spec = PathFinder.find_spec(package)
    return spec.origin or "" if spec else ""


def is_an_import(caller: FrameType) -> bool:
    """Takes a finder's caller. Libraries also ask finders only to see what is installed."""
    return caller.f_back is not None and caller.f_back.f_code.co_name == "_find_and_load_unlocked"


def read(descriptor: int, start: int = 0) -> tuple[list[Note], int]:
    """The notes from this offset on, and the offset after them."""
    text = os.pread(descriptor, os.fstat(descriptor).st_size - start, start)
    whole = text[: text.rfind(b"\n") + 1]
    return [Note(*json.loads(line)) for line in whole.splitlines()], start + len(whole)


def write_ahead(descriptor: int, modules: list[str], script_folder: str) -> None:
    """For a spare, on which no worker has run yet. `completed` fills in the rest."""
    for module in (name for name in modules if _is_slow(name) or name == MULTIPROCESSING):
        note = Note(module, "", {}, "", [], [script_folder])
        os.write(descriptor, json.dumps(note).encode() + b"\n")


def completed(note: Note, environ: dict[str, str]) -> Note | None:
    """Takes what a note that was written ahead lacks from this process."""
    if note.cwd:
        return note
    if note.module.startswith(FACT):
        return None
    package = package_of(note.module)
    origin, cpus = origin_of(package), sorted(os.sched_getaffinity(0))
    whole = Note(note.module, origin, environ, os.getcwd(), cpus, note.path)
    return whole if _is_installed(package, origin) else None


def _is_slow(module: str) -> bool:
    return package_of(module) in PACKAGES or module in _OWN


def _is_installed(package: str, origin: str) -> bool:
    """A checkout of a library, or a script's own datasets.py, is the user's code."""
    return package in ("torch", "rankwatch") or "-packages/" in origin


class ImportRecorder:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._pid = descriptor, os.getpid()
        self._noted = {note.module for note in read(descriptor)[0]}

    def note(self, module: str) -> None:
        if module in self._noted or os.getpid() != self._pid:
            return
        is_early = MULTIPROCESSING in sys.modules and "torch" not in sys.modules
        if is_early and MULTIPROCESSING not in self._noted:
            self._noted.add(MULTIPROCESSING)
            self._write(Note(MULTIPROCESSING, "", {}, "", [], []))
        self._noted.add(module)
        package = package_of(module)
        origin = origin_of(package)
        if _is_installed(package, origin):
            with contextlib.suppress(OSError):
                cpus = sorted(os.sched_getaffinity(0))
                note = Note(
                    module, origin, dict(os.environ), os.getcwd(), cpus, list(map(str, sys.path))
                )
                self._write(note)

    def has_fact(self, fact: str) -> bool:
        return FACT + fact in self._noted

    def note_fact(self, fact: str) -> None:
        self._noted.add(FACT + fact)
        self._write(Note(FACT + fact, "", {}, "", [], []))

    def _write(self, note: Note) -> None:
        if os.getpid() == self._pid:
            os.write(self._descriptor, json.dumps(note).encode() + b"\n")

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        """On ``sys.meta_path``, this notes each import that is not part of a noted one."""
        frame: FrameType | None = sys._getframe(1)
        if not _is_slow(name) or frame is None or not is_an_import(frame):
            return
        while frame := frame.f_back:
            importer = str(frame.f_globals.get("__name__"))
            if frame.f_code.co_name == "<module>" and package_of(importer) in PACKAGES:
                return
        self.note(name)
