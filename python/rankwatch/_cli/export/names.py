"""Gives a module's `state_dict` the keys that it has without its wrappers."""

import collections
from collections.abc import Collection
from typing import Any

from ..._state.adapters import wrappers
from ..._state.errors import StateError

#: Wrappers keep their module under these names, which no model uses.
_INNER = (wrappers.COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_EXTRA_STATE = "_extra_state"
#: No parameter has such a name, so even a save with no layout tells these.
_UNTRAINED = ("running_mean", "running_var", "num_batches_tracked", _EXTRA_STATE)


class Weights(collections.OrderedDict[str, Any]):
    """The `state_dict` of a module, or a copy of one."""

    #: The keys that hold no parameter, for which one rank's value is as good as another's.
    buffers: set[str]


def fits(layout: wrappers.Layout, keys: Collection[Any]) -> bool:
    """Whether a dict with these keys was taken from such a module."""
    others = set(keys).difference(layout["parameters"], layout["buffers"])
    return len(others) < len(keys) and all(str(key).endswith(_EXTRA_STATE) for key in others)


def early_layout(kind: str, keys: Collection[str], ddps: list[str]) -> wrappers.Layout:
    """For a save that has none: what its class, and the prefixes of any DDPs in it, tell."""
    is_parallel = kind in (wrapper.__name__ for wrapper in wrappers.PARALLEL)
    parallel = [""] * is_parallel + ddps
    # DDP keeps parameters equal, so what differs under it is a buffer.
    buffers = [key for key in keys if key.startswith(tuple(parallel))]
    return {"kind": kind, "parallel": parallel, "parameters": [], "buffers": buffers}


def unwrapped(state: dict[str, Any], metadata: Any, layout: wrappers.Layout) -> Weights:
    parallel, buffers = layout["parallel"], set(layout["buffers"])
    weights = Weights()
    weights.buffers = set()
    for key, item in state.items():
        if (name := _plain(key, parallel)) in weights:
            raise StateError(f"two keys would both be called {name} without their wrappers.")
        weights[name] = item
        if key in buffers or key.rpartition(".")[2] in _UNTRAINED:
            weights.buffers.add(name)
    if metadata:
        # It has each module's version. An inner module comes after its wrapper, and so wins.
        vars(weights)["_metadata"] = {_plain(key, parallel): metadata[key] for key in metadata}
    return weights


def _plain(key: str, parallel: list[str]) -> str:
    kept, prefix = [], ""
    for step in key.split("."):
        if step not in _INNER and not (step == "module" and prefix in parallel):
            kept.append(step)
        if step not in _INNER[1:]:
            prefix += f"{step}."
    return ".".join(kept)
