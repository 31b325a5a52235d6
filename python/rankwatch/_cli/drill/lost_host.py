"""``rankwatch drill lost-host``: three local launchers stand for two hosts and a spare."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

#: For each stage, in seconds.
_TIMEOUT = 180
_SERVER, _VICTIM, _SPARE = "127.0.0.1", "127.0.0.2", "127.0.0.3"


def run() -> None:
    print("Drill: 2 hosts train on gloo and a spare waits, until one host is lost.", flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwatch-drill-") as name:
        hosts = _Hosts(Path(name))
        try:
            failure = _lose_a_host(hosts)
        finally:
            hosts.end()
    if failure:
        sys.exit(f"Drill failed: {failure}.")
    print("Drill passed: the spare took over, and the weights are those of an undisturbed run.")


def _lose_a_host(hosts: "_Hosts") -> str | None:
    hosts.start(_SERVER)
    victim, keeper = hosts.start(_VICTIM), hosts.folder / f"keeper-{_VICTIM}"
    if not hosts.wait_until(keeper.exists):
        return "the job did not start"
    spare, is_ready = hosts.start(_SPARE, stderr=subprocess.PIPE), threading.Event()
    threading.Thread(target=_pass_on, args=[spare.stderr, is_ready], daemon=True).start()
    if not hosts.wait_until(is_ready.is_set):
        return "the spare did not get ready"

    print(f"The host {_VICTIM} is lost.", flush=True)
    hosts.launchers.remove(victim)
    # The launcher's keeper has a process group of its own. Stopped, it cannot reap that keeper.
    victim.send_signal(signal.SIGSTOP)
    os.killpg(int(keeper.read_text()), signal.SIGKILL)
    victim.kill()
    victim.wait()
    with contextlib.suppress(subprocess.TimeoutExpired):
        for launcher in hosts.launchers:
            launcher.wait(_TIMEOUT)
    if any(launcher.poll() != 0 for launcher in hosts.launchers):
        return "the job did not go on and finish"
    if not all((hosts.folder / f"right-{host}").exists() for host in (_SERVER, _SPARE)):
        return "the job did not go on from its last step, or its weights are wrong"
    return None


def _pass_on(stream: IO[bytes], is_ready: threading.Event) -> None:
    for line in stream:
        os.write(2, line)
        if b"has its imports done" in line:
            is_ready.set()


class _Hosts:
    def __init__(self, folder: Path) -> None:
        self.folder, self.launchers = folder, list["subprocess.Popen[bytes]"]()
        # Outside the package, the report takes the script for the user's own code.
        self._script = shutil.copy(Path(__file__).with_name("train_on_hosts.py"), folder)
        with socket.create_server((_SERVER, 0)) as probe:
            self._port = probe.getsockname()[1]
        self._token = os.urandom(16).hex()

    def start(self, host: str, stderr: int | None = None) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "rankwatch", "run", "--policy=raise", "--restarts=1"]
        command += ["--unreachable=2s", "--nnodes=2", "--nproc-per-node=1", f"--local-addr={host}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={_SERVER}:{self._port}"]
        command += [f"--rdzv-conf=is_host={host == _SERVER:d}", "--rdzv-id=drill"]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "_RANKWATCH_HOST": host}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        # A drill must not touch a real job's state.
        env |= {"RANKWATCH_STATE_DIR": "", "RANKWATCH_SAVE_EVERY": ""}
        env["RANKWATCH_TOKEN"] = self._token
        command += [str(self._script), str(self.folder), host]
        self.launchers.append(subprocess.Popen(command, env=env, stderr=stderr))
        return self.launchers[-1]

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + _TIMEOUT
        while not condition():
            has_ended = any(launcher.poll() is not None for launcher in self.launchers)
            if has_ended or time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def end(self) -> None:
        for launcher in self.launchers:
            launcher.terminate()
        for launcher in self.launchers:
            launcher.wait()
