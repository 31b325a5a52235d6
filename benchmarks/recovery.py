"""What a SIGKILL costs a job. Each tool runs one, alone on the machine, and its last rank is killed
again and again.

The toy is a small DDP model with a step of 100 ms, kept after every step. Its time runs to the next
step that all ranks finish. Useful time is the progress made, against that of a job that is never
killed and keeps nothing. A step that lacks a rank counts for its share.

The other jobs train GPT-2. Their time lost runs from the kill to the end of the first few steps
after it, less as many steps at full speed.
"""

import argparse
import contextlib
import itertools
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
MODELS = str(Path(__file__).with_name("recovery_models.py"))
INPROCESS = str(Path(__file__).with_name("recovery_inprocess.py"))
STAGES = ["launch", "imports", "group", "model", "restore"]
TIMEOUT = 300.0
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


class Window(NamedTuple):
    """The steps in which a job of GPT-2 comes to full speed, and those that show that speed."""

    first: int = 5
    timed: int = 3


#: Where the host's copy lags, a worker pins more memory in each of its first three offloads.
WINDOWS = {"1.5b": Window(36, 16)}


@dataclass
class Tool:
    launcher: list[str]
    keeping: str
    variables: dict[str, str] = field(default_factory=dict)
    lighthouse: list[str] = field(default_factory=list)


TOOLS = {
    "rankwatch": Tool(["rankwatch", "run", "--restarts=1000"], "state"),
    "rankwatch-script": Tool(["rankwatch", "run", "--restarts=1000", "--standby=script"], "state"),
    "torchrun": Tool(TORCHRUN, "checkpoints"),
    "torchrun-alert": Tool(TORCHRUN + ALERT, "checkpoints", OWN_STORE),
    "torchrun-tuned": Tool(TORCHRUN + ALERT + FORK, "checkpoints", OWN_STORE),
    "ft_launcher": Tool(FT_LAUNCHER, "checkpoints"),
    "ft_launcher-tuned": Tool(FT_LAUNCHER + ALERT, "checkpoints", OWN_STORE),
    "inprocess": Tool([INPROCESS], "checkpoints"),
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
                if step.rank == self.ranks - 1 and step.members == self.ranks and wanted(step):
                    return step
            time.sleep(0.05)
        return None

    def newest_worker(self) -> int:
        return next(step.pid for step in reversed(self.steps()) if step.rank == self.ranks - 1)

    def stages(self, pid: int) -> dict[str, float]:
        """When each has ended in that worker."""
        rows = (line.split() for line in (self.folder / "stages").read_text().splitlines())
        return {name: float(at) for at, _, worker, name in rows if int(worker) == pid}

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
def running(tool: Tool, backend: str, ranks: int, name: str = "toy") -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "wb") as log:
        job = Job(Path(folder), ranks)
        (job.folder / "steps").touch()

        def start(command: list[str], **variables: str) -> None:
            env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            env |= tool.variables | variables
            # Neither side is to compile Python at a restart.
            env.pop("PYTHONDONTWRITEBYTECODE", None)
            job.processes.append(
                subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
            )

        def launch(size: int, **variables: str) -> None:
            arguments = [tool.keeping, backend, folder, str(ranks)]
            program = [JOB, *arguments] if name == "toy" else [MODELS, *arguments, name]
            if tool.launcher == [INPROCESS]:
                return start([sys.executable, INPROCESS, str(size), *program])
            launcher = [word for word in tool.launcher if backend == "gloo" or word not in FORK]
            command = [sys.executable, "-m", *launcher, f"--nproc-per-node={size}"]
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
            start([*command, "--local-addr=127.0.0.1", *program], **variables)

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
        victim = job.newest_worker()
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        step = job.await_step(lambda step: step.at > killed and step.pid != victim)  # noqa: B023
        times.append(step.at - killed if step else None)
        if step is None:
            return times
    time.sleep(max(start + kills * every - time.monotonic(), 0))
    return times


def at_full_speed(job: Job, victim: int | None, window: Window) -> tuple[list[Step], float]:
    """The steps of the last rank's worker after `victim`, and the length of one at full speed."""
    last = job.await_step(
        lambda step: step.number == sum(window) and step.pid == job.newest_worker() != victim
    )
    if last is None:
        sys.exit(f"the job made too few steps:\n{(job.folder / 'log').read_text()[-3000:]}")
    steps = [step for step in job.steps() if step.pid == last.pid]
    return steps, (last.at - steps[window.first - 1].at) / window.timed


def lose_time(job: Job, kills: int, settling: float, window: Window) -> Iterator[list[float]]:
    """For each kill: the time lost, that of each stage and of slow first steps, and a step's."""
    steps, _ = at_full_speed(job, None, Window())
    for _ in range(kills):
        time.sleep(settling)
        killed = time.monotonic()
        os.kill(steps[0].pid, signal.SIGKILL)
        steps, pace = at_full_speed(job, steps[0].pid, window)
        stages = job.stages(steps[0].pid)
        ends = [max(stages[name], killed) for name in STAGES]
        ends.append(steps[window.first - 1].at - window.first * pace)
        yield [ends[-1] - killed, *(b - a for a, b in itertools.pairwise([killed, *ends])), pace]


def compare_on_a_model(options: argparse.Namespace) -> None:
    columns = ["Time lost", *map(str.capitalize, STAGES), "Slow steps", "A step"]
    print(f"\n| Tool | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}", flush=True)
    window = WINDOWS.get(options.job, Window())
    for name in options.tools:
        with running(TOOLS[name], options.backend, options.ranks, options.job) as job:
            lost, *parts = zip(
                *lose_time(job, options.kills, options.settling, window), strict=True
            )
        medians = [f"{statistics.median(part):.2f}" for part in parts]
        print(f"| {name} | {summarise(list(lost))} | {' | '.join(medians)} |", flush=True)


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


def compare_on_the_toy(options: argparse.Namespace) -> None:
    rate = undisturbed_rate(options.backend, options.ranks) if options.every else None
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=["toy", "124m", "compiled", "1.5b", "lora"], default="toy")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--ranks", type=int, default=3)
    # That wrapper needs an older release than ft_launcher does.
    usual = [name for name in TOOLS if name != "inprocess"]
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=usual)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--every", type=float, default=30, help="seconds; 0 for no useful time")
    parser.add_argument("--settling", type=float, default=0, help="seconds before a model's kill")
    parser.add_argument("--plot", type=Path, help="a picture of the toy's progress against time")
    options = parser.parse_args()
    shape = f"{options.job} on {options.backend}, {options.ranks} ranks"
    print(f"{shape}: median (least-most) of {options.kills} kills")
    (compare_on_the_toy if options.job == "toy" else compare_on_a_model)(options)


if __name__ == "__main__":
    main()
