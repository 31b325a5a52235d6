"""Runs torch's real NCCL backend with no GPU, on the fake CUDA and NCCL in `src`.

The library is preloaded, so its functions win over the real ones. torch's kernels do nothing on
it: a job can copy tensors and communicate, but not compute.
"""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COMPILE = [
    *("g++", "-std=gnu++17", "-O1", "-Wall", "-Wextra", "-pthread", "-shared", "-fPIC"),
    *("-fvisibility=hidden", "-Wl,-soname,libcuda.so.1"),
]


@pytest.fixture(scope="session")
def library(pytestconfig, tmp_path_factory):
    sources = sorted((HERE / "src").iterdir())
    digest = hashlib.sha256(repr([COMPILE, *map(Path.read_bytes, sources)]).encode()).hexdigest()
    cache = getattr(pytestconfig, "cache", None)
    folder = (cache.mkdir if cache else tmp_path_factory.mktemp)(f"fake-gpu-{digest[:16]}")
    library = folder / "libcuda.so.1"
    if not library.exists():
        # Several pytest processes may build at once, so each moves a whole file into place.
        draft = folder / f"draft-{os.getpid()}"
        units = [source for source in sources if source.suffix == ".cpp"]
        subprocess.run([*COMPILE, *units, "-o", draft], check=True)
        draft.replace(library)
    return library


@pytest.fixture
def start(start, library):
    """Jobs here have two ranks, each with a fake GPU of its own."""
    env = {"LD_PRELOAD": str(library), "KIT_FAKE_GPU": "1"}
    prelude = f"import sys; sys.path.append({str(HERE)!r})\nfrom fake_kit import *\n"
    return functools.partial(start, ranks=2, backend="nccl", prelude=prelude, env=env)
