"""From the loss of a silent host to the next finished step, with a spare that waits.

Three launchers on this machine stand for two hosts and the spare, with the job of ``recovery.py``.
A host is lost by stopping all of its processes, so that no connection closes. torchft has no
spares, and its time is to the survivor's next step. Each loss gets a new job.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recovery import FT_LAUNCHER, JOB, OWN_STORE, TORCHRUN, Job, Tool, free_port, summarise

RANKWATCH = ["rankwatch", "run", "--restarts=1"]
#: The quickest verdict on a host that torchrun's heartbeats allow.
QUICK = "keep_alive_interval=1,keep_alive_max_attempt=2"
TOOLS = {
    "rankwatch": Tool(RANKWATCH, "state"),
    "rankwatch-tuned": Tool([*RANKWATCH, "--unreachable=1.3s"], "state"),
    "torchrun": Tool(TORCHRUN, "checkpoints", OWN_STORE),
    "torchrun-tuned": Tool(TORCHRUN, "checkpoints", OWN_STORE | {"BENCH_RDZV_CONF": QUICK}),
    "ft_launcher": Tool(FT_LAUNCHER, "checkpoints", OWN_STORE),
    "torchft": Tool(TORCHRUN, "torchft"),
    "torchft-tuned": Tool(
        TORCHRUN,
        "torchft",
        {"BENCH_TIMEOUT": "3"},
        ["--join_timeout_ms=1000", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=500"],
    ),
}
TIMEOUT = 180.0


def family(pid: int) -> list[int]:
    """The process and its descendants."""
    found = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [kin for child in children.read_text().split() for kin in family(int(child))]
    return found


def send(launcher: "subprocess.Popen[bytes]", number: signal.Signals) -> None:
    for pid in family(launcher.pid) if launcher.poll() is None else []:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Hosts(Job):
    def start(self, command: list[str], variables: dict[str, str]) -> None:
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(command, env=env, cwd=self.folder, stdout=log, stderr=log)
        self.processes.append(process)

    def launch(self, tool: Tool, host: int, port: int) -> None:
        address = f"127.0.0.{host + 1}"
        command = [sys.executable, "-m", *tool.launcher, "--nproc-per-node=1", "--rdzv-id=job"]
        command += ["--rdzv-backend=c10d", f"--local-addr={address}"]
        variables = tool.variables | {"_RANKWATCH_HOST": address}
        if tool.keeping == "torchft":
            command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
            variables["REPLICA_GROUP_ID"] = str(host)
            variables["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"
        else:
            conf = [f"is_host={host == 0:d}", *filter(None, [variables.get("BENCH_RDZV_CONF")])]
            command += ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{port}"]
            command += [f"--rdzv-conf={','.join(conf)}"]
        self.start([*command, JOB, tool.keeping, "gloo", str(self.folder), "2"], variables)

    def next_step(self, rank: int, after: float) -> float | None:
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            for step in self.steps():
                if step.rank == rank and step.at > after:
                    return step.at
            time.sleep(0.25)
        return None

    def verdict(self) -> float | None:
        """When rankwatch's first incident was decided, on the clock of the steps."""
        files = self.folder.glob("rankwatch-reports/*.json")
        times = [float(json.loads(file.read_text())["time"]) for file in files]
        return min(times) - time.time() + time.monotonic() if times else None


def lose_a_host(tool: Tool, settling: float) -> tuple[float | None, float | None]:
    """The seconds to the next step from the loss, and from the verdict if there is one."""
    with tempfile.TemporaryDirectory() as folder:
        job, port, is_torchft = Hosts(Path(folder), 2), free_port(), tool.keeping == "torchft"
        (job.folder / "steps").touch()
        try:
            if is_torchft:
                lighthouse = str(Path(sys.executable).with_name("torchft_lighthouse"))
                options = [f"--bind=127.0.0.1:{port}", "--min_replicas=1", *tool.lighthouse]
                job.start([lighthouse, *options], {})
            job.launch(tool, 0, port)
            job.launch(tool, 1, port)
            victim = job.processes[-1]
            if job.await_step(lambda _: True) is None:
                sys.exit(f"the job made no step:\n{(job.folder / 'log').read_text()[-3000:]}")
            if not is_torchft:
                job.launch(tool, 2, port)
            time.sleep(settling)
            send(victim, signal.SIGSTOP)
            lost = time.monotonic()
            # The survivor may still finish the step that it is in.
            step = job.next_step(0, lost + 0.5) if is_torchft else job.next_step(1, lost)
            verdict = job.verdict()
        finally:
            for process in job.processes:
                send(process, signal.SIGKILL)
                process.wait()
    return step and step - lost, step and verdict and step - verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--losses", type=int, default=5)
    parser.add_argument("--settling", type=float, default=20, help="seconds for the spare to start")
    options = parser.parse_args()

    print(f"gloo, 2 hosts and a spare: median (least-most) of {options.losses} losses")
    print("\n| Tool | Loss to the next step | Verdict to the next step |\n|---|---|---|")
    for name in options.tools:
        totals, recoveries = list[float | None](), list[float | None]()
        while len(totals) < options.losses and None not in totals:
            # Each loss strikes another moment between two heartbeats.
            total, recovery = lose_a_host(TOOLS[name], options.settling + 1.13 * len(totals))
            totals.append(total)
            recoveries += [recovery] if recovery else []
        print(f"| {name} | {summarise(totals)} | {summarise(recoveries)} |", flush=True)


if __name__ == "__main__":
    main()
