"""Says where a commit's replicated tensors lie in its slot. The keeper compares those bytes."""

import hashlib
import weakref
from typing import Any, NamedTuple

import torch

from ..adapters import replicas, trained
from .layout import Layout
from .snapshot import Captured


class ReplicaSet(NamedTuple):
    #: The same on all its members.
    key: int
    members: replicas.Ranks
    is_trained: bool
    is_averaged: bool
    names: list[str]
    spans: list[tuple[int, int]]


class Planner:
    """Searches the State again only when it has changed."""

    def __init__(self) -> None:
        self._sets: list[ReplicaSet] = []
        self._layout: Layout | None = None
        #: Of the tensors in `_sets`, among the commit's.
        self._numbers: list[int] = []
        self._parameters: list[weakref.ref[Any]] = []
        self._signature: Any = None

    def news(self, captured: Captured) -> list[ReplicaSet] | None:
        """None if the last answer still holds."""
        if captured.layout is self._layout and self._sign(captured) == self._signature:
            return None
        before, self._sets = self._sets, self._plan(captured)
        self._layout, self._signature = captured.layout, self._sign(captured)
        return None if self._sets == before else self._sets

    def _sign(self, captured: Captured) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (
                [captured.tensors[number].data_ptr() for number in self._numbers],
                [getattr(parameter(), "requires_grad", None) for parameter in self._parameters],
                replicas.circumstances(),
            )

    def _plan(self, captured: Captured) -> list[ReplicaSet]:
        survey, sets, self._numbers = trained.survey(captured.values), [], []
        self._parameters = [weakref.ref(one) for _, one in survey.parameters.values()]
        # A tensor of which the commit has only a converted copy is not found, and not compared.
        numbers = {_identity(tensor): number for number, tensor in enumerate(captured.tensors)}
        for kind, named in sorted(replicas.find(survey).items()):
            held = {name: numbers.pop(_identity(named[name]), None) for name in named}
            # Parameters are in the model's order. State is in that of its making, which can vary.
            order = held if kind.label in (replicas.TRAINED, replicas.FROZEN) else sorted(held)
            found = {name: number for name in order if (number := held[name]) is not None}
            if found:
                self._numbers += found.values()
                sets.append(_set_of(kind, found, captured.layout))
        return sets


def _identity(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _set_of(kind: replicas.Kind, numbers: dict[str, int], layout: Layout) -> ReplicaSet:
    places = [layout.places[number] for number in numbers.values()]
    forms = [(place.dtype, place.shape, place.stride) for place in places]
    names = [name.encode(errors="replace").decode() for name in numbers]
    spans = [layout.span_to_compare(number) for number in numbers.values()]
    # A rank whose GPU makes no digests is compared with none that does.
    lengths = [end - start for start, end in spans]
    key = hashlib.sha256(repr((kind, names, forms, lengths)).encode()).digest()[:8]
    is_trained = kind.label == replicas.TRAINED
    return ReplicaSet(
        int.from_bytes(key, "little"),
        kind.members,
        is_trained,
        replicas.is_averaged(),
        names,
        spans,
    )
