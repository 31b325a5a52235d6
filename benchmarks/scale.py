"""What its links cost a keeper, against the number of ranks.

The first table is from real keepers on this machine, whose workers do without torch and make no
collectives. The second is SIMULATED: the real core, with 100 µs links and a processor for each
keeper. A figure is that of the keeper for which it is greatest, unless it is called a mean.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SETTLE = 3.0
WINDOW = 5.0


def await_notes(folder: Path, event: str, count: int) -> list[dict[str, Any]]:
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        notes = map(json.loads, (folder / "notes").read_text().split("\n")[:-1])
        if len(found := [note for note in notes if note["event"] == event]) >= count:
            return found
        time.sleep(0.5)
    sys.exit(f"not all {count} ranks noted {event!r}")


def processor_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def private_kib(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def measure(ranks: int, folder: Path) -> str:
    (folder / "notes").touch()
    (folder / "job.py").write_text("import bare\nbare.serve()\n")
    path = [str(ROOT / "tests/support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": ":".join(path), "KIT_FOLDER": str(folder)}
    env |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, "-m", "rankwatch", "exec", "--unreachable=never", "job.py"]
    keepers = [
        subprocess.Popen(
            command, env=env | {"RANK": str(rank)}, cwd=folder, stderr=subprocess.DEVNULL
        )
        for rank in range(ranks)
    ]
    try:
        joined = await_notes(folder, "pid", ranks)
        time.sleep(SETTLE)
        before = sum(processor_seconds(keeper.pid) for keeper in keepers)
        time.sleep(WINDOW)
        busy = (sum(processor_seconds(keeper.pid) for keeper in keepers) - before) / WINDOW / ranks
        memory = max(private_kib(keeper.pid) for keeper in keepers)
        killed_at = time.time()
        os.kill(joined[-1]["worker"], signal.SIGKILL)
        took = max(note["at"] for note in await_notes(folder, "fault", ranks - 1)) - killed_at
    finally:
        for keeper in keepers:
            keeper.kill()
            keeper.wait()
    requests = max(note["requests"] for note in joined)
    return f"| {ranks} | {requests} | {memory / 1024:.1f} MiB | {busy:.2%} | {took * 1e3:.0f} ms |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, nargs="*", default=[4, 16, 64, 256])
    parser.add_argument("--simulated", nargs="*", default=["100", "1000", "10000", "100000"])
    parser.add_argument("--lost-hosts", action="store_true", help="1%% vanish with the death")
    options = parser.parse_args()

    print(f"Real keepers, which share {os.cpu_count()} cores\n")
    print(
        "| Ranks | Store requests | Private memory | Mean share of a core | Kill to last callback |"
    )
    print("|---|---|---|---|---|")
    for ranks in options.real:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(ranks, Path(folder)), flush=True)
    if options.simulated:
        print("\nSimulated\n", flush=True)
        bench = ["cargo", "bench", "--quiet", "--package=rankwatch-core", "--bench=scale"]
        words = options.simulated + ["lost-hosts"] * options.lost_hosts
        subprocess.run([*bench, "--", *words], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
