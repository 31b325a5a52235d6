"""``rankwatch drill``: a small training job with a fault, and a check of what came of it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from ..._util.warn import fail
from . import lost_host

RANKS = 3

#: For each kind of fault: what rank 1 does, and the options that keep the drill short.
DRILLS: dict[str, tuple[str, list[str]]] = {
    "cuda_error": ("indexes out of bounds on its GPU", []),
    "exception": ("raises an exception", []),
    "declared": ("calls rankwatch.notify()", []),
    "died": ("is killed", []),
    "left": ("runs out of batches and exits", []),
    "unresponsive": ("is stopped", ["--unresponsive=2s"]),
    "unreachable": ("falls silent, with its keeper", ["--unreachable=2s"]),
    "comm_error": ("loses its Gloo connections", []),
    "mismatch": ("reduces another type than the others", []),
    "deadlock": ("uses two groups in the opposite order", []),
    "timeout": ("hangs", ["--timeout=8s", "--grace=2s"]),
}


def run(name: str | None = None) -> None:
    if name == "list":
        for kind, (what, _) in DRILLS.items():
            print(f"{kind:13} rank 1 {what}")
        print(f"{'recovery':13} rank 1 fails, and the job resumes from its last step")
        print(f"{'lost-host':13} one of two hosts is lost, and a spare takes its place")
        return
    if name == "lost-host":
        return lost_host.run()
    gpus = torch.cuda.device_count()
    recovers = name == "recovery"
    if name is None or recovers:
        name = "cuda_error" if gpus else "exception"
    if name not in DRILLS:
        fail(f"there is no drill {name!r}: choose one of {', '.join(DRILLS)}, recovery, lost-host")
    if name == "cuda_error" and not gpus:
        fail("the drill cuda_error needs a GPU, and there is none: try `rankwatch drill died`")

    what, options = DRILLS[name]
    backend = "nccl" if gpus else "gloo"
    print(f"Drill: {RANKS} ranks train on {backend}, until rank 1 {what}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwatch-drill-") as folder:
        # Outside the package, the report takes the script for the user's own code.
        script = shutil.copy(Path(__file__).with_name("train.py"), folder)
        command = [sys.executable, "-m", "rankwatch", "run", "--policy=raise", *options]
        command += [f"--restarts={recovers:d}"]
        command += ["--share-gpu"] * (0 < gpus < RANKS)
        command += ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        # A drill must not touch a real job's state.
        env = {"OMP_NUM_THREADS": "1", **os.environ, "RANKWATCH_STATE_DIR": ""}
        env["RANKWATCH_SAVE_EVERY"] = ""
        subprocess.run([*command, script, name, backend, folder], env=env, check=False)
        reports = {Path(file.read_text()) for file in Path(folder).glob("cleaned-up-*")}
        survivors = all((Path(folder) / f"cleaned-up-{rank}").exists() for rank in (0, 2))
        finished = len(list(Path(folder).glob("finished-*"))) == RANKS

    if not survivors or len(reports) != 1:
        sys.exit("Drill failed: ranks 0 and 2 did not both catch the fault.")
    (report,) = reports
    if not report.is_file() or json.loads(report.read_text())["kind"] != name:
        sys.exit(f"Drill failed: {report} does not report the fault {name}.")
    if recovers and not finished:
        sys.exit("Drill failed: the job did not resume and finish.")
    outcome = "the job resumed and finished" if recovers else "the other ranks cleaned up"
    print(f"Drill passed: {outcome}. See `rankwatch report {report}`.")
