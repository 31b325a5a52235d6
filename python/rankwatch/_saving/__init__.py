"""Keeps a rank from writing what may be garbage over a good checkpoint."""

from . import files, steps, writers
from .proof import before_the_handler
from .taint import allow, is_tainted

__all__ = ["allow", "before_the_handler", "install", "is_tainted"]


def install() -> None:
    files.install()
    steps.install()
    writers.install()
