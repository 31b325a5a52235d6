"""The callback for Hugging Face's ``Trainer``."""

from ._trainers.huggingface import Callback

__all__ = ["Callback"]
