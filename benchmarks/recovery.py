"""From a SIGKILL to the next step that all ranks finish, and the share of time that is useful.

Each tool runs one job, alone on the machine: a small DDP model with a step of 100 ms, kept after
every step, whose rank 1 is killed again and again. Useful time is the progress made, against that
of a job that is never killed and keeps nothing. A step that lacks a rank counts for its share.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

JOB = str(Path(__file__).with_name("recovery_job.py"))
TIMEOUT = 90.0
#: Time for the job to reach its steady state, before the first kill.
SETTLING = 3.0

TORCHRUN = ["torch.distributed.run", "--max-restarts=1000"]
FT_LAUNCHER = ["nvidia_resiliency_ext.fault_tolerance.launcher", "--max-restarts=1000"]
ALERT = ["--monitor-interval=0.01"]
#: Forks the workers from the launcher, which has imported torch. With this, ft_launcher 0.7.1
#: signals its own process group at the first death, and torchrun's workers cannot initialise CUDA.
FORK = ["--run-path", "--start-method=fork"]
#: Without this, most of torchrun's restarts on Gloo fail on the old workers' keys.
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@dataclass
class Tool:
    launcher: list[str]
    keeping: str
    variables: dict[str, str] = field(default_factory=dict)
    lighthouse: list[str] = field(default_factory=list)


TOOLS = {
    "rankwatch": Tool(["rankwatch", "run", "--restarts=1000"], "state"),
    "torchrun": Tool(TORCHRUN, "checkpoints"),
    "torchrun-tuned": Tool(TORCHRUN + ALERT + FORK, "checkpoints", OWN_STORE),
    "ft_launcher": Tool(FT_LAUNCHER, "checkpoints"),
    "ft_launcher-tuned": Tool(FT_LAUNCHER + ALERT, "checkpoints", OWN_STORE),
    "torchft": Tool(TORCHRUN, "torchft"),
    "torchft-tuned": Tool(
        TORCHRUN + ALERT + FORK,
        "torchft",
        {"BENCH_TIMEOUT": "3"},
        ["--join_timeout_ms=1000", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=500"],
    ),
}


class Step(NamedTuple):
    at: float
    rank: int
    pid: int
    number: int
    members: int


@dataclass
class Job:
    folder: Path
    ranks: int
    processes: list["subprocess.Popen[bytes]"] = field(default_factory=list)

    def steps(self) -> list[Step]:
        rows = (line.split() for line in (self.folder / "steps").read_text().split("\n")[:-1])
        return [Step(float(at), *map(int, rest)) for at, *rest in rows]

    def await_step(self, wanted: Callable[[Step], bool]) -> Step | None:
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and all(
            process.poll() is None for process in self.processes
        ):
            for step in self.steps():
                if step.rank == 1 and step.members == self.ranks and wanted(step):
                    return step
            time.sleep(0.25)
        return None

    def progress(self, start: float, end: float) -> list[tuple[float, float]]:
        """Seconds since the start, and the steps made by then. One that is redone counts once."""
        points, highest, made = [(0.0, 0.0)], 0, 0.0
        for step in self.steps():
            if step.number > highest and start < step.at <= end:
                made += step.members / self.ranks
                points.append((step.at - start, made))
            highest = max(highest, step.number)
        return points


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(tool: Tool, backend: str, ranks: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "wb") as log:
        job = Job(Path(folder), ranks)
        (job.folder / "steps").touch()

        def start(command: list[str], **variables: str) -> None:
            env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            env |= tool.variables | variables
            job.processes.append(
                subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
            )

        def launch(size: int, **variables: str) -> None:
            launcher = [word for word in tool.launcher if backend == "gloo" or word not in FORK]
            command = [sys.executable, "-m", *launcher, f"--nproc-per-node={size}"]
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
            command += ["--local-addr=127.0.0.1", JOB, tool.keeping, backend, folder, str(ranks)]
            start(command, **variables)

        try:
            if tool.keeping == "torchft":
                address = f"127.0.0.1:{free_port()}"
                lighthouse = str(Path(sys.executable).with_name("torchft_lighthouse"))
                start([lighthouse, f"--bind={address}", "--min_replicas=1", *tool.lighthouse])
                for rank in range(ranks):
                    launch(1, REPLICA_GROUP_ID=str(rank), TORCHFT_LIGHTHOUSE=f"http://{address}")
            else:
                launch(ranks)
            if job.await_step(lambda _: True) is None:
                sys.exit(f"the job made no step:\n{(job.folder / 'log').read_text()[-3000:]}")
            time.sleep(SETTLING)
            yield job
        finally:
            for process in job.processes:
                process.terminate()
            for process in job.processes:
                process.wait()


def undisturbed_rate(backend: str, ranks: int) -> float:
    with running(Tool(TORCHRUN, "nothing"), backend, ranks) as job:
        start = time.monotonic()
        time.sleep(5)
        points = job.progress(start, time.monotonic())[1:]
    return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])


def disturb(job: Job, kills: int, every: float) -> list[float | None]:
    """The time that each recovery took. ``None`` ends the list, where one never came."""
    start, chance, times = time.monotonic(), random.Random(0), list[float | None]()
    for kill in range(kills):
        # A moment's pause lets each kill strike another part of a step.
        time.sleep(max(start + kill * every - time.monotonic(), 0) + 0.5 + chance.random() / 10)
        victim = next(step.pid for step in reversed(job.steps()) if step.rank == 1)
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        step = job.await_step(lambda step: step.at > killed and step.pid != victim)  # noqa: B023
        times.append(step.at - killed if step else None)
        if step is None:
            return times
    time.sleep(max(start + kills * every - time.monotonic(), 0))
    return times


def summarise(samples: list[float | None]) -> str:
    times = [sample for sample in samples if sample is not None]
    parts = (
        [f"{statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f})"] if times else []
    )
    return "; ".join(parts + [f"no recovery from kill {len(samples)}"] * (None in samples))


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        # The first is drawn wide, so that a line which equals it does not hide it.
        width = 1.2 if axes.lines else 3.5
        axes.step(*zip(*points, strict=True), where="post", label=name, linewidth=width)
    axes.set(xlabel="Seconds", ylabel="Steps of progress")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--every", type=float, default=30, help="seconds; 0 for no useful time")
    parser.add_argument("--plot", type=Path, help="a picture of progress against time")
    options = parser.parse_args()
    rate = undisturbed_rate(options.backend, options.ranks) if options.every else None

    print(f"{options.backend}, {options.ranks} ranks: median (least-most) of {options.kills} kills")
    print("\n| Tool | Kill to the next step | Useful time |\n|---|---|---|")
    curves = {}
    for name in options.tools:
        with running(TOOLS[name], options.backend, options.ranks) as job:
            start = time.monotonic()
            times = disturb(job, options.kills, options.every)
            span = max(time.monotonic() - start, options.kills * options.every)
            curves[name] = job.progress(start, start + span)
        useful = f"{curves[name][-1][1] / (rate * span):.1%}" if rate else "not measured"
        print(f"| {name} | {summarise(times)} | {useful} |", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
