"""What a trainer's commits hold in the place of objects that FSDP1 or DeepSpeed has sharded.

FSDP2 needs nothing here, since its shards are DTensors.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._state.adapters import deepspeed, flat
from .._state.adapters.flat_weights import FlatWeights, fsdp1_wrappers
from .._util.warn import warn_once


def engine_of(wrapped: Any) -> Any:
    """DeepSpeed's, if the model is in one."""
    is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(wrapped).__mro__)
    return wrapped if is_engine else None


def obstacle(wrapped: Any, others: list[Any]) -> str | None:
    """`others` are the modules that commits would hold besides the model."""
    if any(map(flat.is_shard, (one for module in others for one in module.parameters()))):
        return "another callback holds a sharded module"
    if (engine := engine_of(wrapped)) is not None:
        try:
            feature = deepspeed.unkept(engine)
        except AttributeError:
            return "it does not know the engine of this DeepSpeed"
        return feature and f"it cannot keep the state of DeepSpeed with {feature}"
    handles = [wrapper._handle for wrapper in fsdp1_wrappers(wrapped) if wrapper._handle]
    if any(one is not None for handle in handles for one in handle.flat_param._param_extensions):
        return "it cannot keep the state of FSDP1 with tensor parallelism"
    return None


class Sharding:
    def __init__(self, wrapped: Any, is_within_step: Callable[[], bool]) -> None:
        """`is_within_step` is the trainer's own view of its accumulation."""
        self._wrapped, self._is_within_step = wrapped, is_within_step
        self.engine = engine_of(wrapped)
        self._is_fsdp1 = bool(fsdp1_wrappers(wrapped))

    def adapt(self, objects: dict[str, Any]) -> dict[str, Any]:
        if self._is_fsdp1:
            _warn_of_own_state(objects["model"])
            return objects | {"model": FlatWeights(self._wrapped)}
        if self.engine is None:
            return objects
        objects = objects | {"optimizers": [deepspeed.ZeroOptimizer(self.engine)]}
        if self.engine.zero_optimization_partition_weights():
            _warn_of_own_state(objects["model"])
            zero = self.engine.optimizer
            objects["model"] = FlatWeights(
                objects["model"], lambda: zero.checkpoint_event_prologue()
            )
        return objects

    @property
    def steps(self) -> int:
        """DeepSpeed accumulates across the end of an epoch, so its steps are not Lightning's."""
        return 0 if self.engine is None else int(self.engine.global_steps)

    @property
    def holds_gradients(self) -> bool:
        """A commit could not keep them."""
        if self.engine is not None:
            return deepspeed.is_accumulating(self.engine)
        return self._is_fsdp1 and self._is_within_step()


def _warn_of_own_state(model: Any) -> None:
    kinds: dict[Any, None] = dict.fromkeys(map(type, model.modules()))
    for kind in kinds:
        is_torchs = kind.load_state_dict.__module__.partition(".")[0] == "torch"
        if not is_torchs and kind.state_dict is not torch.nn.Module.state_dict:
            warn_once(
                f"commits hold the parameters and buffers of the sharded model, and leave out "
                f"whatever else {kind.__name__}.load_state_dict would load. To have it resumed, "
                "return it from get_extra_state."
            )
