"""Tells the tensors of FSDP1 and DeepSpeed ZeRO, which are shards without being DTensors."""

from typing import Any

#: The attribute of a tensor that is one rank's partition of ZeRO's master weights.
_PARTITION = "_rankwatch_partition"
#: The adapters whose state fits one world size only. Saves hold these names.
WEIGHTS, OPTIMIZER = "FlatWeights", "ZeroOptimizer"


def mark_partition(tensor: Any) -> None:
    setattr(tensor, _PARTITION, True)


def is_partition(tensor: Any) -> bool:
    """Its gradient is a buffer of DeepSpeed's, which holds nothing between two steps."""
    return _PARTITION in tensor.__dict__


def is_shard(tensor: Any) -> bool:
    marks = getattr(tensor, "__dict__", None)
    return bool(
        marks and ("ds_tensor" in marks or "_fsdp_flattened" in marks or _PARTITION in marks)
    )


def local(shard: Any) -> Any:
    """This rank's numbers. A parameter of ZeRO stage 3 shows all of them or none."""
    marks = shard.__dict__
    held = marks.get("ds_tensor", marks.get("_local_shard"))
    return shard if held is None else held
