"""Turns a State's values into pickles and a list of tensors."""

import gc
import operator
import pickle
from typing import Any

from . import buckets, generators, objects, shards
from .errors import one_line
from .skeleton import Packer
from .tables import Tables

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)
_DEVICE = operator.itemgetter(3)


class Capturer:
    """`given` is what State was called with, before any resume.

    It tells a keyword that the script has assigned to from one whose object it changes in place.
    """

    def __init__(self, given: dict[str, Any] | None = None) -> None:
        self._given = given
        self._placings = shards.Placings()
        self._tables = Tables(self._placings)
        self._buckets = buckets.Recorder()

    def capture(self, values: dict[str, Any], notes: dict[str, Any]) -> Packer:
        # The collector would take the many short-lived objects for old ones, and then walk the
        # whole heap every hundred commits or so.
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return self._capture(values, notes)
        finally:
            if was_enabled:
                gc.enable()

    def _capture(self, values: dict[str, Any], notes: dict[str, Any]) -> Packer:
        orders = self._buckets.orders(values)
        described = {name: objects.describe(value) for name, value in values.items()}
        try:
            packer = self._tables.pack(values, described)
            packer.dump(described)
        except _UNPICKLABLE:
            self._blame(described)
            raise
        given = values if self._given is None else self._given
        context = {
            "keywords": list(given),
            "rebound": [it for it in values if it not in given or given[it] is not values[it]],
            "buckets": orders,
            "notes": notes,
            "generators": generators.take(set(map(_DEVICE, packer.forms))),
        }
        packer.dump(context)
        return packer

    def _blame(self, described: dict[str, Any]) -> None:
        for name, value in described.items():
            try:
                Packer(self._placings).dump(value)
            except _UNPICKLABLE as error:
                raise TypeError(
                    f"State cannot keep {name}, which cannot be pickled ({one_line(error)}). "
                    "Give it state_dict and load_state_dict methods, or leave it out."
                ) from error
