"""What this process is handed: descriptors on a socket, and its variables at the launch."""

import os
import socket


def receive(source: socket.socket, length: int = 1 << 16) -> tuple[bytes, list[int]]:
    text, descriptors, _, _ = socket.recv_fds(source, length, 16)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return text, descriptors


def launch_environment() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        entries = file.read().split(b"\0")
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry)
