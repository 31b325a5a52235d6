"""Keeps this rank's partition of a DeepSpeed ZeRO optimizer, and its engine's counters."""

import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

from . import flat
from .wrappers import uncompiled

#: By the optimizer's class: its attributes for the master weights, and for the parameters that
#: each partition of those is cut from.
_KNOWN = {
    "DeepSpeedZeroOptimizer": ("single_partition_of_fp32_groups", "round_robin_bit16_groups"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp32_partitioned_groups_flat", "fp16_groups"),
    "BF16_Optimizer": ("fp32_groups_flat_partition", "bf16_groups"),
}
#: Of the optimizer's `state_dict`. The rest of it follows from the config, and the script's wins.
_MASTERS = ("single_partition_of_fp32_groups", "fp32_flat_groups")
_PROGRESS = (*_MASTERS, "base_optimizer_state", "optimizer_state_dict", "overflow")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_COUNTERS = (
    "global_steps",
    "global_samples",
    "micro_steps",
    "skipped_steps",
    "_is_gradient_accumulation_boundary",
)


def unkept(engine: Any) -> str | None:
    """What this engine uses whose state would not come back."""
    return next((name for name, is_used in _features(engine) if is_used), None)


def _features(engine: Any) -> Iterator[tuple[str, Any]]:
    zero, config = engine.optimizer, engine._config.zero_config
    yield "ZeRO stage 0", not engine.zero_optimization()
    yield type(zero).__name__, type(zero).__name__ not in _KNOWN
    yield "pipeline parallelism", engine.pipeline_parallelism
    yield "tensor parallelism", engine.mp_world_size > 1
    yield "sequence parallelism", getattr(engine, "sequence_parallel_size", 1) > 1
    yield "expert parallelism", engine.has_moe_layers
    for offload in filter(None, (config.offload_optimizer, config.offload_param)):
        yield "offload to NVMe", offload.device == "nvme"
        yield "partial offload", getattr(offload, "ratio", 1) < 1
    # It keeps the powers of its betas in C++, and a new process rounds those in another way.
    yield "DeepSpeedCPUAdam", hasattr(zero.optimizer, "ds_opt_adam")
    yield "hierarchical partitions", config.zero_hpz_partition_size > 1
    yield "quantization", any(flag for name, flag in config if name.startswith("zero_quantized"))
    yield "elastic_checkpoint", config.elastic_checkpoint
    yield "Muon", "muon" in type(zero.optimizer).__name__.lower()
    yield "torch_autocast with float16", getattr(zero, "torch_autocast_gradscaler", None)
    yield "random-LTD", getattr(engine, "random_ltd_scheduler", None)
    yield (
        "DeepCompile",
        hasattr(engine, "is_deepcompile_enabled") and engine.is_deepcompile_enabled(),
    )
    yield (
        "unmanaged accumulation",
        not getattr(engine, "managed_gradient_accumulation", lambda: 1)(),
    )


def is_accumulating(engine: Any) -> bool:
    """Whether DeepSpeed's own buffers hold gradients that no step has used yet."""
    # Accelerate says where the steps are. Otherwise DeepSpeed counts the batches.
    if (is_at_boundary := engine._is_gradient_accumulation_boundary) is not None:
        return not is_at_boundary
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


class ZeroOptimizer:
    def __init__(self, engine: Any) -> None:
        zero = engine.optimizer
        masters, groups = (getattr(zero, name) for name in _KNOWN[type(zero).__name__])
        for partition in masters:
            flat.mark_partition(partition)
        #: A commit finds these here, to check their numbers and to compare their settings.
        self.optimizer, self.masters = zero.optimizer, tuple(masters)
        self._engine = weakref.ref(engine)
        names = {id(one): uncompiled(name) for name, one in engine.module.named_parameters()}
        members = [[names.get(id(parameter)) for parameter in group] for group in groups]
        layout = (type(zero).__name__, members, [partition.numel() for partition in masters])
        self._layout = hashlib.sha256(repr(layout).encode()).hexdigest()

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    def state_dict(self) -> dict[str, Any]:
        engine: Any = self._engine()
        whole, scaler = engine.optimizer.state_dict(), _dynamic_scaler(engine.optimizer)
        state = {key: whole[key] for key in _PROGRESS if key in whole}
        state |= {key: [one.detach() for one in state[key]] for key in _MASTERS if key in state}
        return {
            "layout": self._layout,
            "zero": state,
            "scaler": {name: getattr(scaler, name) for name in _SCALER} if scaler else {},
            "engine": {name: getattr(engine, name) for name in _COUNTERS},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "layout" not in state:
            raise ValueError("it was not partitioned by DeepSpeed ZeRO, as it is here")
        if state["layout"] != self._layout:
            raise ValueError("DeepSpeed ZeRO has partitioned it in another way")
        engine: Any = self._engine()
        zero = engine.optimizer
        # DeepSpeed wants the states of all ranks, and reads only this rank's.
        states = [zero.state_dict() | state["zero"]] * engine.dp_world_size
        zero.load_state_dict(states, load_optimizer_states=True, load_from_fp32_weights=True)
        if scaler := _dynamic_scaler(zero):
            vars(scaler).update(state["scaler"])
        vars(engine).update(state["engine"])
        if engine.zero_optimization_partition_weights():
            zero.checkpoint_event_epilogue()  # Gathers the small parameters, as a step does.


def _dynamic_scaler(zero: Any) -> Any:
    scaler = getattr(zero, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None
