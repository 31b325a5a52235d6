"""Writes a value as `.safetensors` or `.pt`, whole or not at all."""

import contextlib
import ctypes
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..._state.disk import drafts
from ..._state.errors import StateError

#: What safetensors calls each dtype that it has.
_DTYPES = {
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "torch.bfloat16": "BF16",
    "torch.bool": "BOOL",
    "torch.complex64": "C64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
}
_METADATA = "__metadata__"


def check(file: Path) -> None:
    """Before the save is read, which can take minutes."""
    if file.suffix not in (".safetensors", ".pt"):
        raise StateError(f"the name {file} must end in .safetensors or .pt, to say what to write.")
    if not os.path.isdir(file.parent):
        raise StateError(f"cannot write {file}: there is no folder {file.parent}.")
    if os.path.exists(file) and not os.path.isfile(file):
        raise StateError(f"cannot write {file}: it is there already, and is not a plain file.")


def write(value: Any, keyword: str, file: Path) -> None:
    target = Path(os.path.realpath(file))
    draft = target.with_name(f".rankwatch-{secrets.token_hex(8)}.partial")
    try:
        with drafts.durable(draft) as output:
            if target.exists():
                with contextlib.suppress(OSError):  # Bucket mounts have no modes.
                    shutil.copymode(target, draft)
            (_write_pt if file.suffix == ".pt" else _write_safetensors)(value, keyword, output)
        draft.replace(target)
    except OSError as error:
        raise StateError(f"cannot write {file}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _dotted(*path: Any) -> str:
    return ".".join(map(str, path))


def _write_pt(value: Any, keyword: str, output: BinaryIO) -> None:
    for path, leaf in _leaves(value):
        if not all(map(_loads_by_default, (*path, leaf))):
            raise StateError(
                f"{_dotted(keyword, *path)} has a key or a value that a default torch.load does "
                "not read. Export other parts, as in KEYWORD.PART."
            )
    try:
        torch.save(value, output)
    except RuntimeError as error:
        # torch puts an error of its own in the place of whatever has stopped a write.
        raise error.__context__ or error from None


def _loads_by_default(value: Any) -> bool:
    if isinstance(value, torch.Tensor | str | float | None):
        return True
    if isinstance(value, int) and abs(value) < 1 << 64:
        return True
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        return False
    return True


def _write_safetensors(value: Any, keyword: str, output: BinaryIO) -> None:
    """The format is the length of a JSON header, the header, and the tensors' bytes."""
    tensors: dict[str, Any] = {}
    for path, leaf in _leaves(value):
        name = _dotted(*path) if path else keyword
        if obstacle := _obstacle(path, leaf, name in tensors or name == _METADATA):
            raise StateError(
                f"{_dotted(keyword, *path)} {obstacle}, which a .safetensors file cannot hold. "
                "Write a .pt file."
            )
        tensors[name] = leaf
    if not tensors:
        raise StateError(f"{keyword} holds no tensors. Write a .pt file.")
    # With the widest elements first, each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].element_size())
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        dtype = _DTYPES[str(tensor.dtype)]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    output.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        if tensor.nbytes:
            dense = tensor.resolve_conj().resolve_neg().contiguous()
            output.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _obstacle(path: tuple[Any, ...], leaf: Any, is_name_taken: bool) -> str:
    if not all(isinstance(key, str | int) for key in path):
        return "has a key that is no string"
    if not isinstance(leaf, torch.Tensor):
        return f"is of type {type(leaf).__name__}"
    if leaf.layout is not torch.strided:
        return "is sparse"
    if str(leaf.dtype) not in _DTYPES:
        return f"has dtype {leaf.dtype}"
    return "has a name that is taken" if is_name_taken else ""
