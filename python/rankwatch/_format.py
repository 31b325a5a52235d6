"""The names that the pickles in a save refer to.

They are part of the format, and so is the name of this module: the code around it can move.
"""

import pickle
from dataclasses import dataclass
from typing import Any

import torch

#: The modules under which saves have these names.
MODULES = (__name__, "rankwatch._state.skeleton")


@dataclass(eq=False)
class Saved:
    """Stands for an object that has `state_dict` and `load_state_dict`."""

    kind: str
    state: Any
    #: What the object's own `state_dict` leaves out.
    extra: Any = None


def tensor(number: int) -> Any:
    raise pickle.UnpicklingError("only rankwatch can read this pickle")


def shard(local: Any, placing: tuple[Any, ...]) -> Any:
    raise pickle.UnpicklingError("only rankwatch can read this pickle")


def table(pickled: bytes) -> Any:
    raise pickle.UnpicklingError("only rankwatch can read this pickle")


def given(name: tuple[Any, ...]) -> Any:
    raise pickle.UnpicklingError("only rankwatch can read this pickle")


def variable(data: Any, is_parameter: bool, requires_grad: bool) -> Any:
    if is_parameter:
        return torch.nn.Parameter(data, requires_grad)
    return data.detach().requires_grad_(requires_grad)
