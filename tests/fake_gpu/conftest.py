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
    os.environ.get("FAKE_GPU_CXX", "g++"),
    *("-std=gnu++17", "-O1", "-Wall", "-Wextra", "-pthread", "-shared", "-fPIC"),
    *("-fvisibility=hidden", "-Wl,-soname,libcuda.so.1"),
]


class Health:
    """`src/health.cpp` says what each file of the folder does."""

    UUID = "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f"

    def __init__(self, library, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "libnvidia-ml.so.1").symlink_to(library)
        self.env = {
            "LD_PRELOAD": str(library),
            "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
            "KIT_FAKE_GPU": "1",
            "FAKE_GPU_HEALTH": str(folder),
        }

    def set(self, **values):
        for name, value in values.items():
            (self.folder / name).write_text(f"{value}\n")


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
def health(library, tmp_path):
    """The fake GPU's health, with NVML to tell of it."""
    return Health(library, tmp_path / "health")


@pytest.fixture
def start(start, library):
    """Jobs here have two ranks, each with a fake GPU of its own."""
    env = {"LD_PRELOAD": str(library), "KIT_FAKE_GPU": "1"}
    prelude = f"import sys; sys.path.append({str(HERE)!r})\nfrom fake_kit import *\n"
    return functools.partial(start, ranks=2, backend="nccl", prelude=prelude, env=env)
