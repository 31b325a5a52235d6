"""Writes into the script's own tensors, and makes views of them again."""

from typing import Any

import torch

from . import shards

#: A storage's identity, an offset in it, a shape, strides and a dtype.
Place = tuple[int, int, tuple[int, ...], tuple[int, ...], Any]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def memory(value: Any) -> Any:
    """The ordinary tensor that holds this one's data, if there is one."""
    local = value._local_tensor if shards.is_dtensor(value) else value
    is_plain = type(local) in _PLAIN and not local.is_nested and not local.is_quantized
    return local if is_plain and local.layout is torch.strided and not local.is_meta else None


def storage(value: Any) -> int | None:
    local = memory(value)
    return None if local is None else int(local.untyped_storage()._cdata)


def place(value: Any) -> Place | None:
    if memory(value) is not value:
        return None
    key = value.untyped_storage()._cdata
    return key, value.storage_offset(), tuple(value.shape), value.stride(), value.dtype


def is_alike(first: Any, second: Any) -> bool:
    def form(tensor: Any) -> tuple[Any, ...]:
        kind = torch.Tensor if type(tensor) in _PLAIN else type(tensor)
        placements = getattr(tensor, "placements", None)
        return kind, tensor.shape, tensor.dtype, tensor.device, tensor.layout, placements

    if not all(isinstance(one, torch.Tensor) for one in (first, second)):
        return False
    if first.is_nested or second.is_nested or torch.nn.parameter.is_lazy(second):
        return False
    return form(first) == form(second)


def are_equal(first: Any, second: Any) -> bool:
    if not is_alike(first, second) or memory(first) is None:
        return False
    first, second = memory(first), memory(second)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def write(saved: Any, live: Any) -> None:
    """The two are alike."""
    if saved is live or live.is_meta:
        return
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        if live.layout is not torch.strided:
            _write_sparse(saved, live)
        elif (local := memory(live)) is None or memory(saved) is None:
            live.copy_(saved)
        else:
            source = memory(saved)
            # An expanded tensor has one element for the whole of such a dimension.
            for dim, (size, stride) in enumerate(zip(local.shape, local.stride(), strict=True)):
                if size > 1 and not stride:
                    local, source = local.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
            local.copy_(source)


def _write_sparse(saved: Any, live: Any) -> None:
    if live.layout is not torch.sparse_coo:
        if live._nnz() != saved._nnz():
            live.resize_as_sparse_(saved)
        live.copy_(saved)
    elif live._values().shape == saved._values().shape and torch.equal(
        live._indices(), saved._indices()
    ):
        # The script may have a name for the values.
        live._values().copy_(saved._values())
        live._coalesced_(saved.is_coalesced())
    else:
        live.copy_(saved)


def view(base: Any, offset: int, stride: tuple[int, ...], saved: Any) -> Any:
    """`saved` as a view of the storage `base`, or as it is if it does not fit there."""
    last = offset + sum((size - 1) * step for size, step in zip(saved.shape, stride, strict=True))
    if base.device != saved.device or (last + 1) * saved.element_size() > base.nbytes():
        return saved
    result = saved.new_empty(0).set_(base, offset, saved.shape, stride)
    write(saved, result)
    return result
