"""The callback for Lightning's ``Trainer``."""

from ._integrations.lightning import Callback

__all__ = ["Callback"]
