"""Reads and sets the generators of persistent workers, which run on from epoch to epoch."""

import pickle
import queue
import sys
import traceback
import types
import weakref
from typing import Any

from .parts import Attributes, Changes, OwnGenerators, get_states, set_states

_ANSWER = "rankwatch"


class _Request:
    """A worker serves it by unpickling it, in its turn after the batches that it was asked for."""

    def __init__(self, built: Attributes, state: bytes | None) -> None:
        self._arguments = built, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _serve, self._arguments


def loop_variables() -> dict[str, Any]:
    """In a worker, those of torch's loop."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return dict(next(frame for frame in frames if frame.f_code.co_name == "_worker_loop").f_locals)


def _serve(built: Attributes, state: bytes | None) -> None:
    loop = loop_variables()
    root = types.SimpleNamespace(dataset=loop["dataset"], collate_fn=loop["collate_fn"])
    found, changes = OwnGenerators({"0": root}).with_global(), Changes(root, built)
    if state is not None:
        states, attributes = pickle.loads(state)
        set_states(found, states)
        changes.put_back(attributes)
    answer = pickle.dumps((get_states(found), changes.take()))
    loop["data_queue"].put(((_ANSWER, loop["worker_id"]), answer))
    raise queue.Empty  # So the worker waits for its next task.


def exchange(iterator: Any, built: Attributes, states: list[bytes] | None = None) -> list[bytes]:
    """Each worker's state once it has done its tasks, and has taken on its one of `states`."""
    built = {key: value for key, value in built.items() if key[0].startswith("0.dataset")}
    for number, tasks in enumerate(iterator._index_queues):
        tasks.put(_Request(built, states[number] if states else None))
    answers: dict[int, bytes] = {}
    batches = []
    while len(answers) < len(iterator._index_queues):
        key, data = iterator._get_data()
        if isinstance(key, tuple) and key[0] == _ANSWER:
            answers[key[1]] = data
        else:
            batches.append((key, data))
    if batches:
        _unread(iterator, batches)
    return [answers[number] for number in sorted(answers)]


def _unread(iterator: Any, batches: list[Any]) -> None:
    owner = weakref.proxy(iterator)  # A cycle would keep the workers alive.

    def get_data() -> Any:
        if len(batches) == 1:
            del owner._get_data
        return batches.pop(0)

    iterator._get_data = get_data
