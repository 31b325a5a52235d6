"""Keeps a rank from writing what may be garbage over a good checkpoint."""

from .. import events
from . import files, proof, steps, writers


def install() -> None:
    files.install()
    steps.install()
    writers.install()
    events.fault_made.append(proof.before_the_handler)
