"""Keeps this rank's part of a ZeroRedundancyOptimizer, whose own `state_dict` needs a gather."""

import sys
from typing import Any


def is_zero(value: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(value, module.ZeroRedundancyOptimizer)


def take(optimizer: Any) -> dict[str, Any]:
    # A scheduler sets the outer groups, and each step copies those to the inner ones.
    outer = [
        {k: value for k, value in one.items() if k != "params"} for one in optimizer.param_groups
    ]
    return {**optimizer.optim.state_dict(), "outer_groups": outer}


def load(optimizer: Any, state: dict[str, Any]) -> None:
    optimizer.optim.load_state_dict({key: state[key] for key in ("state", "param_groups")})
    for group, saved in zip(optimizer.param_groups, state["outer_groups"], strict=True):
        group.update(saved)
