"""What the check for NaNs adds to one commit of GPT-2 with AdamW, for the host and for the GPU.

Commits with and without the check take turns in one process, which needs no keeper.
"""

import argparse
import os
import runpy
import statistics
import time
from pathlib import Path

import torch
from rankwatch._state.memory import snapshot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["tiny", "30m", "124m"], default="124m")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt2.py"))
    has_gpu = torch.cuda.is_available()
    with torch.device("cuda" if has_gpu else "cpu"):
        model = example["GPT2"](example["SIZES"][options.size])
    optimizer = example["make_optimizer"](model, 1e-9)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    values = {"model": model, "optimizer": optimizer}
    writers = [snapshot.Writer([os.memfd_create("slot")], "", resumed=values) for _ in range(2)]

    def commit(is_checked: bool) -> tuple[float, float]:
        """The host's milliseconds, and the GPU's."""
        writer = writers[is_checked]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * has_gpu)]
        if events:
            # The GPU is kept busy, as by a step, so that it never waits for the host.
            torch.cuda._sleep(50_000_000)
            events[0].record()
        start = time.perf_counter()
        captured = writer.capture(values, {})
        writer.write(captured if is_checked else captured._replace(values={}), 0, 1)
        host = (time.perf_counter() - start) * 1000
        if not events:
            return host, 0
        events[1].record()
        writer.finish()
        torch.cuda.synchronize()
        return host, events[0].elapsed_time(events[1])

    rounds = [(commit(False), commit(True)) for _ in range(2 + options.rounds)][2:]
    size = writers[0].size / 1e9
    print(f"GPT-2 {options.size}, {size:.2f} GB: median of {options.rounds} commits\n")
    print("| | Host | GPU |\n|---|---|---|")
    for name, times in zip(("Unchecked", "Checked"), zip(*rounds, strict=True), strict=True):
        host, gpu = map(statistics.median, zip(*times, strict=True))
        print(f"| {name} | {host:.2f} ms | {gpu:.2f} ms |")


if __name__ == "__main__":
    main()
