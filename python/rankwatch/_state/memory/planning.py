"""Sorts a commit's tensors: those that other ranks must have too, and those that are frozen.

The keeper compares the first kind. Both go into the host's pool, if they are worth it.
"""

import collections
import hashlib
import weakref
from typing import Any, NamedTuple

import torch

from ... import _native
from ..adapters import replicas, trained
from ..serialize import tensors
from ..serialize.skeleton import Form
from .layout import Layout, Region

#: In bytes. The pool's memory comes in units of half that.
_WORTH_POOLING = 4 << 20
#: A commit waits for a GPU to look at frozen tensors, so they must be this share of the State.
_WORTH_WAITING = 1 / 16
#: What has changed this often is not frozen. An adapter may be merged into its base once.
_MOST_CHANGES = 2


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
        #: The numbers of the frozen tensors, if they are worth keeping apart.
        self.frozen: list[int] = []
        self.regions: list[Region] = []
        #: For each kind, the numbers of its tensors by their names.
        self._replicated: dict[replicas.Kind, dict[str, int]] = {}
        self._names: dict[int, str] = {}
        self._changes = collections.Counter[str]()
        self._parameters: list[weakref.ref[Any]] = []
        self._watched: list[int] = []
        self._signature: Any = None
        self._told: tuple[Layout | None, list[ReplicaSet]] = None, []

    def follow(self, values: dict[str, Any], held: list[Any], forms: list[Form]) -> None:
        """`held` are the commit's tensors. `forms` is the same list for as long as it is equal."""
        if (
            self._signature
            and self._signature[0] is forms
            and self._sign(held) == self._signature[1]
        ):
            return
        survey = trained.survey(values)
        self._parameters = [weakref.ref(one) for _, one in survey.parameters.values()]
        # A tensor of which the commit has only a converted copy is not found, and not compared.
        numbers = {_identity(tensor): number for number, tensor in enumerate(held)}
        frozen = ((name, tensors.memory(one)) for name, one in survey.frozen())
        found = {numbers.get(_identity(one)): name for name, one in frozen if one is not None}
        self._names = {number: name for number, name in found.items() if number is not None}
        self._replicated = _replicated(survey, numbers)
        self._watched = [number for kind in self._replicated.values() for number in kind.values()]
        self._divide([tensor.nbytes for tensor in held], forms)
        self._signature, self._told = (forms, self._sign(held)), (None, self._told[1])

    def _sign(self, held: list[Any]) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (
                [held[number].data_ptr() for number in self._watched],
                [getattr(parameter(), "requires_grad", None) for parameter in self._parameters],
                replicas.circumstances(),
            )

    def _divide(self, sizes: list[int], forms: list[Form]) -> None:
        names = self._names.items()
        frozen = [number for number, name in names if self._changes[name] < _MOST_CHANGES]
        worth = max(_WORTH_POOLING, _WORTH_WAITING * sum(sizes))
        self.frozen = frozen if sum(sizes[number] for number in frozen) >= worth else []
        groups = collections.defaultdict[tuple[replicas.Ranks, str], list[int]](list)
        taken = set(self.frozen)
        for number in self.frozen:
            groups[(), forms[number][3]].append(number)
        if _native.local_ranks() > 1 and not replicas.is_averaged():
            for kind, named in self._replicated.items():
                for number in (number for number in named.values() if number not in taken):
                    groups[kind.members, forms[number][3]].append(number)
        self.regions = [
            Region(numbers, members, device)
            for (members, device), numbers in groups.items()
            if sum(sizes[number] for number in numbers) >= _WORTH_POOLING
        ]

    def note_changes(self, numbers: set[int]) -> None:
        """Of frozen tensors, or of their neighbours."""
        names = [self._names[number] for number in numbers]
        self._changes.update(names)
        if any(self._changes[name] == _MOST_CHANGES for name in names):
            self._signature = None

    def news(self, layout: Layout) -> list[ReplicaSet] | None:
        """What the keeper is to compare. None if the last answer still holds."""
        if layout is self._told[0]:
            return None
        sets = [_set_of(kind, named, layout) for kind, named in self._replicated.items()]
        is_news, self._told = sets != self._told[1], (layout, sets)
        return sets if is_news else None


def _identity(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _replicated(
    survey: trained.Survey, numbers: dict[Any, int]
) -> dict[replicas.Kind, dict[str, int]]:
    """Takes what it finds out of `numbers`."""
    kinds = {}
    for kind, named in sorted(replicas.find(survey).items()):
        held = {name: numbers.pop(_identity(named[name]), None) for name in named}
        # Parameters are in the model's order. State is in that of its making, which can vary.
        order = held if kind.label in (replicas.TRAINED, replicas.FROZEN) else sorted(held)
        if found := {name: number for name in order if (number := held[name]) is not None}:
            kinds[kind] = found
    return kinds


def _set_of(kind: replicas.Kind, numbers: dict[str, int], layout: Layout) -> ReplicaSet:
    places = [layout.places[number] for number in numbers.values()]
    forms = [(place.dtype, place.shape, place.stride) for place in places]
    names = [name.encode(errors="replace").decode() for name in numbers]
    spans = [layout.span_to_compare(number) for number in numbers.values()]
    # A rank whose GPU makes no digests is compared with none that does.
    lengths = [end - start for start, end in spans]
    key = hashlib.sha256(repr((kind, names, forms, lengths)).encode()).digest()[:8]
    is_trained, is_averaged = kind.label == replicas.TRAINED, replicas.is_averaged()
    return ReplicaSet(
        int.from_bytes(key, "little"), kind.members, is_trained, is_averaged, names, spans
    )
