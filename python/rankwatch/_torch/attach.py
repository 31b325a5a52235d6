"""Puts the hooks into torch, once, when the script first forms a group."""

import functools
import os
import platform
from datetime import timedelta
from typing import Any

import torch

from .. import _native
from .._util.patching import wrap
from .._util.warn import warn_once

OLDEST = (2, 8)
#: The newest torch in which the layout of the option structs has been checked.
NEWEST = (2, 16)

#: The methods of ``ProcessGroup`` that communicate.
_CALLS = """
    _allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced
    all_to_all_single allgather allgather_coalesced allgather_into_tensor_coalesced allreduce
    allreduce_coalesced alltoall alltoall_base barrier broadcast gather gather_into_tensor
    gather_single recv recv_anysource reduce reduce_scatter reduce_scatter_single
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced scatter send
""".split()  # noqa: SIM905
_TIMEOUT_SETTERS = {"_set_default_timeout", "set_timeout", "_add_ephemeral_timeout"}


def _classes(*names: str) -> tuple[type, ...]:
    found = (getattr(torch._C._distributed_c10d, name, None) for name in names)
    return tuple(dict.fromkeys(filter(None, found)))


def gloo_classes() -> tuple[type, ...]:
    return _classes("ProcessGroupGloo")


def nccl_classes() -> tuple[type, ...]:
    return _classes("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")


@functools.cache
def watchable_classes() -> tuple[type, ...]:
    """The backend classes whose calls the hooks see."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version < OLDEST or platform.machine() not in ("x86_64", "aarch64"):
        warn_once(
            f"torch {torch.__version__} on {platform.machine()} is not supported (2.8 or later on "
            "x86-64 or arm64 is), so collectives run as on stock PyTorch"
        )
        return ()
    if version > NEWEST:
        warn_once(
            f"torch {torch.__version__} is newer than this rankwatch, so the roots and reductions "
            "of calls are not compared: upgrade rankwatch"
        )
    folder = os.path.join(os.path.dirname(torch._C.__file__), "lib")
    gloo, nccl, unknown = _native.attach(folder, version <= NEWEST)
    if unknown:
        warn_once(f"this torch uses NCCL functions that are not watched: {', '.join(unknown)}")
    if torch.version.hip:
        nccl = False
        warn_once("ROCm is not supported, so collectives on GPUs run as on stock PyTorch")
    if not (gloo or nccl):
        warn_once(
            f"rankwatch cannot hook into the libraries in {folder}, so collectives are not watched "
            "and run as on stock PyTorch. Run `rankwatch doctor`."
        )
    _locate_calls()
    _follow_estimates()
    return (gloo_classes() if gloo else ()) + (nccl_classes() if nccl else ())


def _locate_calls() -> None:
    c10d = torch._C._distributed_c10d
    places = [(c10d.ProcessGroup, name, True) for name in _CALLS]
    for owner, name, is_site in [*places, (c10d.Reducer, "prepare_for_backward", False)]:
        if name in vars(owner):
            setattr(owner, name, _native.Located(vars(owner)[name], is_site))


def _follow_estimates() -> None:
    """Under ``_time_estimator`` NCCL only simulates calls, so they are not to be recorded."""

    def start(real: Any, backend: Any, /) -> None:
        real(backend)
        _native.begin_estimate()

    for owner in _classes("Backend") + nccl_classes():
        if "_start_time_estimate" in vars(owner):
            wrap(owner, "_start_time_estimate")(start)


def backends_of(owner: Any) -> list[Any]:
    """The C++ backends of a process group, or the backend itself."""
    devices = getattr(owner, "_device_types", None)
    found = [owner] if devices is None else [owner._get_backend(device) for device in devices]
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in another.
    return list(
        {
            id(backend): backend
            for backend in (getattr(backend, "wrapped_pg", backend) for backend in found)
        }.values()
    )


def on_timeout_change(changed: Any) -> None:
    """Has ``changed(backend, timeout, is_extension)`` follow each of torch's setters."""

    def follow(is_extension: bool) -> Any:
        def setter(real: Any, owner: Any, /, *args: timedelta, **kwargs: timedelta) -> None:
            real(owner, *args, **kwargs)
            for backend in backends_of(owner):
                changed(backend, *args, *kwargs.values(), is_extension)

        return setter

    for owner in _classes("Backend", "ProcessGroup") + gloo_classes() + nccl_classes():
        for name in _TIMEOUT_SETTERS.intersection(vars(owner)):
            wrap(owner, name)(follow("ephemeral" in name))
