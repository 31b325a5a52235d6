"""Keeps the fork server's imports from a new worker until its script imports them.

The script may set variables first, so only then can it be seen whether they fit.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import NoReturn

from ... import _native
from ..._runtime.edits import file_of
from ..._runtime.import_notes import is_an_import, origin_of
from ..._util.stacks import encodable
from .preload import Batch, Preload

#: Compiled code reads such variables as it is loaded, where that cannot be recorded.
_READ_NATIVELY = tuple(
    """
    ARROW_ ATEN_ C10_ CUBLAS CUDA_ CUDNN_ DNNL_ GLOG_ GOMP_ GOTO_ KMP_ MKL_ NCCL_ NPY_ OMP_ ONEDNN_
    OPENBLAS_ PYTORCH_ TORCH_ TORCHDYNAMO TORCHINDUCTOR_ TRITON_
    """.split()  # noqa: SIM905
)


class ImportHook:
    def __init__(self, preloaded: Preload, may_be_edited: bool) -> None:
        if may_be_edited and (file := preloaded.changed_file()):
            _be_replaced(f"{encodable(file)} has changed since it was first imported")
        self._batches = list(preloaded.batches)
        self._set_by_imports = {name for batch in self._batches for name in batch.writes}
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._environ_at_fork = dict(os.environ)
        for path in {tuple(batch.note.path) for batch in self._batches}:
            _check_shadows(path, preloaded.dependencies())
        _reseed()
        names = [name for batch in self._batches for name in batch.modules]
        self._order = list(sys.modules)
        self._hidden = {name: sys.modules.pop(name) for name in names}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hidden or not is_an_import(sys._getframe(1)):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, and later takes whatever has replaced it."""

    def exec_module(self, module: ModuleType) -> None:
        with self._lock:
            while module.__name__ in self._hidden:
                self._hand_out(self._batches.pop(0))

    def _hand_out(self, batch: Batch) -> None:
        for package, origin in batch.packages.items():
            if origin_of(package) != origin:
                self._start_over(f"the script takes {package} from another place")
        then, now = batch.note.environ, os.environ
        changed = {name for name in {*then, *now} if then.get(name) != now.get(name)}
        for name in sorted(changed - self._set_by_imports):
            if name in batch.reads or name.startswith(_READ_NATIVELY):
                self._start_over(
                    f"{name} has another value than when {batch.note.module} was first imported"
                )
        modules = {name: self._hidden.pop(name) for name in batch.modules}
        if "torch._C" in modules:
            _add_in_order(modules, self._order)
        else:
            sys.modules.update(modules)
        for name, value in batch.writes.items():
            if name not in changed:
                now[name] = value
        if "torch._C" in batch.modules:
            _set_up_openmp(self._environ_at_fork)
            # Without MKL, as on arm64, torch read OMP_NUM_THREADS anew at the fork too.
            sys.modules["torch"].init_num_threads()

    def _start_over(self, why: str) -> None:
        # A child that the script has forked cannot be replaced, and takes what there is.
        if os.getpid() == self._pid:
            _be_replaced(why)


def _be_replaced(why: str) -> NoReturn:
    _native.tell_preload_unusable(why)
    while True:
        threading.Event().wait()


def _add_in_order(modules: dict[str, ModuleType], order: list[str]) -> None:
    """pickle names `torch.contiguous_format` after the first module that has imported torch.

    That name is in every key of the compiler's caches, so it must be the one of a cold start.
    """
    for name in order:
        if name in modules:
            sys.modules[name] = modules[name]
        elif name == "__mp_main__" or "torch" in _own_names(sys.modules.get(name)):
            sys.modules[name] = sys.modules.pop(name)


def _own_names(module: object) -> Collection[str]:
    """This does not wake a lazy module."""
    return vars(module) if type(module) is ModuleType else ()


def _check_shadows(path: Sequence[str], dependencies: set[str]) -> None:
    """The fork server has not looked in the script's folders, so that it runs no user code."""
    own: set[str] = set()
    for folder in {*path} - {*sys.path}:
        with contextlib.suppress(OSError):
            own.update(name.removesuffix(".py") for name in os.listdir(folder or "."))
    for name in sorted(own & dependencies):
        # A folder at the end of the path, as setuptools adds one, hides nothing.
        found = PathFinder.find_spec(name, path)
        if found and found.origin and found.origin != file_of(sys.modules.get(name)):
            _be_replaced(f"the script's own module {name} hides one that its libraries import")


def _set_up_openmp(environ_at_fork: dict[str, str]) -> None:
    """LLVM's OpenMP, as in conda, read its variables anew at the fork, before the script ran."""
    settings = [
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith(("GOMP_", "KMP_", "OMP_")) and environ_at_fork.get(name) != value
    ]
    if settings:
        torch = ctypes.CDLL(sys.modules["torch._C"].__file__)
        if set_defaults := getattr(torch, "kmp_set_defaults", None):
            set_defaults(os.fsencode("|".join(settings)))


def _reseed() -> None:
    """Python's own generator does this at each fork."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
