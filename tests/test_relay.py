"""The socket through which `rankwatch run` prints for its keepers."""

import os
import socket

import pytest
from rankwatch._cli import relay


def send(text):
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.connect("\0" + os.environ[relay.RELAY])
        keeper.sendall(text.encode())


def test_a_text_is_printed_or_refused_and_never_lost(capfd, monkeypatch):
    monkeypatch.setenv(relay.RELAY, "")
    lines = [f"verdict {number}\n" for number in range(50)]
    with relay.relaying():
        for line in lines:
            send(line)
    assert capfd.readouterr().err == "".join(lines)
    with pytest.raises(ConnectionRefusedError):
        send("too late\n")
