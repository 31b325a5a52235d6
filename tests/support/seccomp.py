"""Makes one system call fail for a command and its children."""

import platform

PTRACE, PROCESS_VM_READV = (117, 270) if platform.machine() == "aarch64" else (101, 310)


def denying(number, error):
    """A script that runs its arguments as a command. `error` is a name in `errno`."""
    return f"""
import ctypes, errno, os, struct, sys
load_number, if_that = (0x20, 0, 0, 0), (0x15, 0, 1, {number})
deny, allow = (6, 0, 0, 0x50000 | errno.{error}), (6, 0, 0, 0x7FFF0000)
rules = b"".join(struct.pack("HBBI", *rule) for rule in (load_number, if_that, deny, allow))
rules, libc = ctypes.create_string_buffer(rules), ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(rules)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
