"""Knows the steps that wrappers add to the names of a module's tensors."""

from typing import Any, TypedDict

import torch

#: Where `torch.compile` keeps the module that it wraps.
COMPILED = "_orig_mod"
#: These keep it as `module`, which a model may also call a child of its own.
PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Layout(TypedDict):
    """What the keys of a `state_dict` do not tell a reader who lacks the script's code."""

    kind: str
    #: The prefixes of the modules that are `PARALLEL`.
    parallel: list[str]
    parameters: list[str]
    buffers: list[str]


def layout(
    root: Any, parts: dict[str, Any], parameters: dict[str, Any], buffers: dict[str, Any]
) -> Layout:
    """`parts` are the modules by their prefixes."""
    return {
        "kind": type(root).__name__,
        "parallel": [prefix for prefix, module in parts.items() if isinstance(module, PARALLEL)],
        "parameters": list(parameters),
        "buffers": list(buffers),
    }


def uncompiled(name: str) -> str:
    """A dotted name or a prefix, as it is without `torch.compile`."""
    return ".".join(step for step in name.split(".") if step != COMPILED)
