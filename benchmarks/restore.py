"""How long a State takes to resume, beside torch's own ways. It is one process, with no keeper.

`many` is a model of small tensors with AdamW, from memory and from a save. `bandwidth` is the copy
of GPT-2 with AdamW from a commit to the GPU, beside one from pinned memory.
"""

import argparse
import functools
import io
import os
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rankwatch._state.disk import restore, saver
from rankwatch._state.memory import from_memory, snapshot
from rankwatch._state.memory.contents import Contents


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def trained(model: torch.nn.Module) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def committed(values: dict[str, Any]) -> Contents:
    slots = [os.memfd_create("slot")]
    writer = snapshot.Writer(slots, "")
    writer.write(writer.capture(values, {}), 0, 1)
    writer.finish()
    return Contents(slots[0])


def many(options: argparse.Namespace) -> None:
    def model() -> torch.nn.Module:
        # With its optimizer's state, a layer has eight tensors.
        blocks = ([torch.nn.Linear(8, 8) for _ in range(50)] for _ in range(options.tensors // 400))
        return torch.nn.Sequential(*(torch.nn.Sequential(*block) for block in blocks))

    def fresh() -> dict[str, Any]:
        return {"model": (made := model()), "optimizer": torch.optim.AdamW(made.parameters())}

    def from_torch(values: dict[str, Any]) -> None:
        for name, saved in torch.load(io.BytesIO(file.getvalue())).items():
            values[name].load_state_dict(saved)

    values, file = trained(model()), io.BytesIO()
    torch.save({name: value.state_dict() for name, value in values.items()}, file)
    contents = committed(values)
    with tempfile.TemporaryDirectory() as folder:
        saver.save(contents, Path(folder), 0, 1, "job", "1")
        ways: dict[str, Callable[[dict[str, Any]], object]] = {
            "`torch.load` and `load_state_dict`": from_torch,
            "From memory": lambda values: from_memory.load(contents, values, lambda *_: None),
            "From a save": lambda values: restore.restore(Path(folder), values, 0, 1),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for name, way in [*ways.items()] * options.rounds:
            times[name].append(seconds(functools.partial(way, fresh())))
    for name, samples in times.items():
        print(f"| {name} | {statistics.median(samples):.2f} s |")


def bandwidth(options: argparse.Namespace) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt2.py"))
    with torch.device("cuda"):
        values = trained(example["GPT2"](example["SIZES"][options.size]))
    contents = committed(values)
    devices = {place.device: torch.device(place.device) for place in contents.places}
    pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    ways: dict[str, tuple[int, Callable[[], object]]] = {
        "A copy from pinned memory": (pinned.nbytes, pinned.cuda),
        "A commit's tensors": (contents.size, lambda: contents.copies(devices)),
        "The whole resume": (
            contents.size,
            lambda: from_memory.load(contents, values, lambda *_: None),
        ),
    }
    for name, (size, way) in ways.items():
        samples = [seconds(way) for _ in range(1 + options.rounds)][1:]
        print(f"| {name} | {size / statistics.median(samples) / 1e9:.1f} GB/s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["many", "bandwidth"])
    parser.add_argument("--tensors", type=int, default=50_000)
    parser.add_argument("--size", choices=["124m", "1.5b"], default="124m")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    print(f"Median of {options.rounds}\n\n| | |\n|---|---|")
    {"many": many, "bandwidth": bandwidth}[options.what](options)


if __name__ == "__main__":
    main()
