"""Proves of a tensor that a fault has not touched it.

Garbage begins in the memory of the calls that were cancelled, and goes wherever the script then
computes with it. So another address proves nothing, and the proof has two parts:

- Until ``Fault``. On the CPU a script sees a result only after a wait, and that raises. On a GPU
  the host runs ahead, so only what nothing writes to before the optimizer's step is safe.
- Since ``Fault``. The tensor was there when the exception was made, and has not changed.
"""

import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import _native
from ..._util.patching import is_from_a_handler
from .. import delivery
from ..torch_layers import call_uncompiled
from . import arrays, steps, variables
from .arrays import Span

#: How many elements are compared before all are.
_HEAD = 16


class _Print(NamedTuple):
    """Changes when an array is written to."""

    span: Span
    version: int
    #: A write through ``.data`` or NumPy leaves the version as it is.
    sample: bytes


#: For the latest fault, by its number: the script's arrays as the exception found them.
_found: dict[int, list[tuple[weakref.ref[Any], _Print]]] = {}


def _print_of(array: Any) -> _Print | None:
    is_tensor = arrays.is_tensor(array)
    if array.is_inference() if is_tensor else not array.flags.owndata:
        return None
    span = arrays.span(array)
    return span and _Print(span, array._version if is_tensor else 0, arrays.sample(array, span))


def _take_fingerprints(fault_number: int) -> None:
    global _found
    if fault_number in _found:
        return
    fingerprints = []
    try:
        with delivery.shield(), sys.modules["torch"]._C.DisableTorchFunction():
            for array in variables.find(steps.owners(), arrays.kinds()):
                pairs = ((piece, _print_of(piece)) for piece in arrays.pieces(array))
                fingerprints += [(weakref.ref(piece), taken) for piece, taken in pairs if taken]
    except Exception as error:
        # Another thread may change what is searched. What was not found is then not proven.
        if delivery.is_fault(error) or is_from_a_handler(error):
            raise
    if fault_number not in _found:
        _found = {fault_number: fingerprints}


def before_the_handler(fault_number: int) -> None:
    """Called as ``Fault`` is made, before any of the script's code can go on with garbage."""
    if not _native.last_call() or _native.policy() in ("observe", "kill"):
        return
    # The cancel waits for `deliver`, which raises only the class. The instance is made later.
    frames = traceback.walk_stack(sys._getframe())
    if not any(frame.f_code is delivery.deliver.__code__ for frame, _ in frames):
        call_uncompiled(_take_fingerprints, fault_number)


def _generator_states() -> Iterator[Any]:
    """A checkpoint often holds these, and they are copies that are made as it is written."""
    torch = sys.modules["torch"]
    yield torch.get_rng_state()
    if torch.cuda.is_initialized():
        yield from (generator.get_state() for generator in torch.cuda.default_generators)
    if random := sys.modules.get("numpy.random"):
        yield random.get_state()[1]


class _Evidence:
    def __init__(self, fault_number: int, call: int, damaged: list[Span], on_gpu: bool) -> None:
        _take_fingerprints(fault_number)
        waiting = set(map(id, steps.waiting_for_their_step(call))) if on_gpu else None
        updated = set(map(id, steps.updated_in_backward()))
        self._spoilt = list(damaged)
        candidates = []
        for reference, taken in _found.get(fault_number, ()):
            if (array := reference()) is None:
                continue
            now = _print_of(array)
            if now != taken or id(array) in updated:
                self._spoilt += [now.span] if now else []
            if now:
                candidates.append((array, now.span))

        self._good: list[Span] = []
        #: By outline, the arrays that something may be a copy of, and whether each is good.
        self._originals: dict[object, list[tuple[Any, bool]]] = defaultdict(list)
        self._heads: dict[int, bytes] = {}
        for array, span in candidates:
            if self._is_spoilt(span):
                self._originals[arrays.outline(array)].append((array, False))
            elif waiting is None or id(array) in waiting:
                self._originals[arrays.outline(array)].append((array, True))
                self._good.append(span)
        for state in _generator_states():
            self._originals[arrays.outline(state)].append((state, True))

    def _is_spoilt(self, span: Span) -> bool:
        return any(map(span.overlaps, self._spoilt))

    def _is_a_good_copy(self, array: Any) -> bool:
        """As ``.cpu()`` and ``deepcopy`` make them."""
        head, whole, verdicts = arrays.content(array, _HEAD), None, set()
        for original, is_good in self._originals[arrays.outline(array)]:
            if id(original) not in self._heads:
                self._heads[id(original)] = arrays.content(original, _HEAD)
            if is_good not in verdicts and self._heads[id(original)] == head:
                whole = whole or arrays.content(array)
                if arrays.content(original) == whole:
                    verdicts.add(is_good)
        return verdicts == {True}

    def proves(self, contents: list[Any]) -> bool:
        proven = numbers = 0
        for array in (piece for whole in contents for piece in arrays.pieces(whole)):
            span = arrays.span(array)
            if span is None or self._is_spoilt(span):
                return False
            if span.start == span.end:
                continue
            if any(good.covers(span) for good in self._good) or self._is_a_good_copy(array):
                proven += 1
            elif array.ndim == 0:
                numbers += 1
            else:
                return False
        # Beside good weights, a loss or a count is no more in doubt than a Python number is.
        return bool(proven) or not numbers


def are_untouched(contents: list[Any] | None) -> bool:
    """On a tainted rank. ``None`` stands for tensors that cannot be listed."""
    info, damage = _native.fault_info(), _native.damage()
    if info is None or damage is None:
        return False
    call, ranges, on_gpu = damage
    if steps.may_have_used(call) or _native.context_is_dead(False):
        return False
    if not ranges:  # A barrier has no memory to spoil.
        return True
    try:
        damaged = [Span(*pair) for pair in ranges]
        return contents is not None and _Evidence(info[0], call, damaged, on_gpu).proves(contents)
    except Exception as error:
        if delivery.is_fault(error) or is_from_a_handler(error):
            raise
        return False  # A kind of tensor that cannot be read.
