"""Spares a new worker what `torch.compile` finds out about the machine, the first time it runs.

Only such facts are kept. Compiling ahead would fix settings that the script may yet change.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._util.patching import wrap
from .import_notes import ImportRecorder

#: The functions that hash the compilers' own files, in the modules where some version has them.
_KEYS = {
    "torch._inductor.codecache": "torch_key",
    "triton.runtime.cache": "triton_key",
    "triton.compiler.compiler": "triton_key",
}


def hash_sources() -> None:
    """In the fork server, once a worker has compiled. The functions keep their results."""
    if "torch._inductor.compile_fx" in sys.modules:
        for module, function in _KEYS.items():
            with contextlib.suppress(Exception):
                getattr(sys.modules[module], function)()


def remember_trial_builds(
    recorder: Callable[[], ImportRecorder | None], module: ModuleType
) -> None:
    """For each kind of vector instruction, torch loads a trial build in a new Python."""

    @wrap(module.VecISA, "check_build")
    def check_build(real: Any, isa: Any, code: str, /) -> bool:
        if (notes := recorder()) is None:
            return bool(real(isa, code))
        build = module._get_isa_dry_compile_fingerprint(isa.build_arch_flags())
        trial = repr((build, isa.build_macro(), code, os.environ.get("LD_LIBRARY_PATH")))
        fact = hashlib.sha256(trial.encode()).hexdigest()
        if not notes.has_fact(fact) and real(isa, code):
            notes.note_fact(fact)
        return notes.has_fact(fact)
