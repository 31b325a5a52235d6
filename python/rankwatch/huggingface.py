"""The callback for Hugging Face's ``Trainer``."""

from ._integrations.huggingface import Callback

__all__ = ["Callback"]
