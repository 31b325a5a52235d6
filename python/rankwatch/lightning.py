"""The callback for Lightning's ``Trainer``."""

from ._trainers.lightning import Callback

__all__ = ["Callback"]
