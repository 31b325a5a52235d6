"""The CPU time that the checks for NaNs and for diverged replicas take in a step of GPT-2.

It starts itself as a job of one rank on the CPU. That rank tells its keeper to digest all its
tensors, as each rank of a DDP job does, in every other commit.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import rankwatch
import torch
from rankwatch import _native
from rankwatch._state.adapters import norms
from rankwatch._state.memory import finite, planning


def seconds_of(work: Callable[[], object], rounds: int) -> float:
    samples = []
    for _ in range(rounds):
        start = time.process_time()
        work()
        samples.append(time.process_time() - start)
    return statistics.median(samples)


def keepers_seconds() -> float:
    fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def seconds_to_digest(state: rankwatch.State, spans: list[tuple[int, int]], rounds: int) -> float:
    everything = planning.ReplicaSet(1, (0,), True, False, [""] * len(spans), spans)
    added = []
    for _ in range(rounds):
        took = []
        for sets in ([], [everything]):
            _native.tell_replicas(sets)
            start = keepers_seconds()
            state.commit()
            while _native.await_count(1) == "pending":
                pass
            took.append(keepers_seconds() - start)
        added.append(took[1] - took[0])
    return statistics.median(added)


def measure(size_name: str, sequences: int, rounds: int) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt2.py"))
    size = example["SIZES"][size_name]
    model = example["GPT2"](size)
    optimizer = example["make_optimizer"](model, 1e-9)
    row = torch.randint(size.vocabulary, (1, size.context + 1))
    model(row[:, :8]).backward()
    optimizer.step()
    passes = seconds_of(lambda: model(row).backward(), 1)
    step = sequences * passes + seconds_of(optimizer.step, 1)

    log, gradients = norms.Log(), [parameter.grad for parameter in model.parameters()]
    log.prepare(is_on_gpu=False)
    costs = {"Gradients": seconds_of(lambda: log.add(norms.of(gradients), 0, 0), rounds)}
    optimizer.zero_grad()
    values = {"model": model, "optimizer": optimizer}
    check = finite.Check(values)
    with torch.inference_mode():
        costs["NaNs in the commit"] = seconds_of(lambda: check.begin(values, None), rounds)
    state = rankwatch.State(**values)
    assert state._committer is not None
    places = state._committer._writer.capture(values, {}).layout.places
    spans = [(place.offset, place.offset + place.size) for place in places]
    costs["Digests, in the keeper"] = seconds_to_digest(state, spans, rounds)
    costs["Together"] = sum(costs.values())

    print(f"GPT-2 {size_name}, {sum(place.size for place in places) / 1e9:.2f} GB a commit.")
    print(f"One sequence takes {passes:.2f} s, so a step of {sequences} takes {step:.0f} s.\n")
    print("| Check | CPU time | Of the step |\n|---|---|---|")
    for name, seconds in costs.items():
        print(f"| {name} | {seconds * 1000:.0f} ms | {seconds / step:.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["tiny", "30m", "124m"], default="124m")
    parser.add_argument("--sequences", type=int, default=40, help="in a step")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if _native.is_watched():
        return measure(options.size, options.sequences, options.rounds)
    command = [sys.executable, "-m", "rankwatch", "exec", os.path.abspath(__file__), *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        sys.exit(subprocess.run(command, cwd=folder, env=env, check=False).returncode)


if __name__ == "__main__":
    main()
