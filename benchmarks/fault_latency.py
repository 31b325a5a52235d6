"""From a fault on one rank to the last survivor's handler, beside plain torchrun.

Each sample is a job of its own: 3 ranks run all_reduce, or train with DDP, until rank 1 fails.
Both times come from the host's monotonic clock. The two launchers take turns, one job at a time. A
handler that has not run 3 s after the fault counts as never.

For the worst case, one more job is restarted warm, and meets its fault again and again.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = Path(__file__).with_name("fault_latency_job.py")
RANKS = 3
LAUNCHERS = {"rankwatch": ["rankwatch", "run"], "torchrun": ["torch.distributed.run"]}
FAULTS = [
    "kill",
    "kill-4GiB",
    "kill-before-backward",
    "kill-in-backward",
    "exception",
    "left",
    "mismatch",
    "deadlock",
    "device-assert",
]
SUDDEN = ["kill", "kill-before-backward", "kill-in-backward", "exception", "device-assert"]


def measure(launcher: list[str], backend: str, fault: str, faults: int = 1) -> list[float | None]:
    """One job's times in milliseconds, with ``None`` where a survivor's handler never ran."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *launcher, "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        command += [str(JOB), backend, fault, folder]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "RANKWATCH_REPORT_DIR": folder}
        job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
        samples = []
        for attempt in range(faults):
            files = Path(folder).glob(f"{attempt}.*")
            times = {file.suffix: float(file.read_text()) * 1000 for file in files}
            if ".1" not in times:
                sys.exit(f"the job ended before its fault:\n{job.stderr[-3000:]}")
            failed = times.pop(".1")
            samples.append(max(times.values()) - failed if len(times) == RANKS - 1 else None)
    return samples


def summarise(samples: list[float | None]) -> str:
    times = [sample for sample in samples if sample is not None]
    if not times:
        return "never"
    text = f"{statistics.median(times):.1f} ms ({min(times):.1f}-{max(times):.1f})"
    missed = len(samples) - len(times)
    return f"{text}; never in {missed} of {len(samples)}" if missed else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--faults", nargs="+", choices=FAULTS)
    parser.add_argument("--in-a-row", type=int, default=100, help="faults in one restarting job")
    options = parser.parse_args()
    faults = options.faults or (FAULTS if options.backend == "nccl" else FAULTS[:-1])

    print(f"{options.backend}: median (least-most) of {options.runs} jobs\n")
    print(f"| Fault | {' | '.join(LAUNCHERS)} |\n|---|---|---|")
    for fault in faults if options.runs else []:
        rounds = [
            [measure(launcher, options.backend, fault)[0] for launcher in LAUNCHERS.values()]
            for _ in range(options.runs)
        ]
        columns = [summarise(list(samples)) for samples in zip(*rounds, strict=True)]
        print(f"| {fault} | {' | '.join(columns)} |", flush=True)

    if count := options.in_a_row:
        print(f"\n| {count} in a row | rankwatch |\n|---|---|")
        restarting = [*LAUNCHERS["rankwatch"], f"--restarts={count - 1}"]
        for fault in (fault for fault in faults if fault in SUDDEN):
            samples = measure(restarting, options.backend, fault, count)
            print(f"| {fault} | {summarise(samples)} |", flush=True)


if __name__ == "__main__":
    main()
