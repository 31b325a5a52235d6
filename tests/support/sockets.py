"""What the kernel knows of a process's sockets and memory."""

import contextlib
import ipaddress
import os
import struct
from pathlib import Path

_ESTABLISHED, _LISTENING = "01", "0A"


def descriptors(pid):
    """What each of its descriptors leads to."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found[link] = os.readlink(link)
    return found


def _table(pid, name):
    return [line.split() for line in Path(f"/proc/{pid}/net/{name}").read_text().splitlines()[1:]]


def _inodes(pid):
    return {target[8:-1] for target in descriptors(pid).values() if target.startswith("socket:")}


def _address(text):
    host, port = text.split(":")
    words = struct.unpack(f">{len(host) // 8}I", bytes.fromhex(host))
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))), int(port, 16)


def _tcp(pids, state):
    rows = {row[9]: row for name in ("tcp", "tcp6") for row in _table(pids[0], name)}
    rows = {inode: row for inode, row in rows.items() if row[3] == state}
    return [[rows[inode] for inode in _inodes(pid) & rows.keys()] for pid in pids]


def listening(pid):
    return [_address(row[1]) for row in _tcp([pid], _LISTENING)[0]]


def connections(pids):
    """How many each has. They must share a network."""
    return [len(rows) for rows in _tcp(pids, _ESTABLISHED)]


def local_names(pid):
    inodes = _inodes(pid)
    return {row[7] for row in _table(pid, "unix") if row[6] in inodes and len(row) > 7}


def private_memory(pid):
    """In bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) << 10
