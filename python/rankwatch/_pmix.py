"""A program that prints the host of rank 0, which mpirun tells only through PMIx."""

import ctypes
import os
import shutil
import signal

_PATIENCE = 60
_STRING = 3


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def _library() -> ctypes.CDLL:
    """An MPI outside the system's folders has its own."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(shutil.which("mpirun") or "/")))
    beside = os.path.join(prefix, "lib", "libpmix.so.2")
    return ctypes.CDLL(beside if os.path.exists(beside) else "libpmix.so.2")


def main() -> None:
    signal.alarm(_PATIENCE)
    pmix, process, value = _library(), _Process(), ctypes.POINTER(_Value)()
    nothing = (None, ctypes.c_size_t(0))
    if pmix.PMIx_Init(ctypes.byref(process), *nothing) == 0:
        process.rank = 0
        status = pmix.PMIx_Get(ctypes.byref(process), b"pmix.hname", *nothing, ctypes.byref(value))
        if status == 0 and value.contents.type == _STRING:
            print(value.contents.string.decode())
        # Without this, mpirun would take the task for failed, and the script could not use MPI.
        pmix.PMIx_Finalize(*nothing)


if __name__ == "__main__":
    main()
