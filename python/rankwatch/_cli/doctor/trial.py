"""Runs a job of two ranks in which one freezes, and reads what came of it."""

import contextlib
import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import settings
from .finding import Finding

#: In seconds. Importing torch from a cold network disk can take minutes.
_TIMEOUT = 300
#: How long one rank may outlive the other.
_LAST_STEPS = 20
#: The user's variables that the trial keeps. The others would page someone, or touch a real job.
_KEPT = ("RANKWATCH_PORTS", "RANKWATCH_TOKEN")
_GET_TORCH = "Install an official build of PyTorch 2.8 or later, or upgrade rankwatch."


def run(folder: Path) -> Iterator[Finding]:
    _run_job(folder)
    facts: dict[str, Any] = {}
    for line in _lines(folder / "facts"):
        facts |= json.loads(line)
    output = _lines(folder / "output")
    incidents = [json.loads(file.read_text()) for file in folder.glob("reports/*.json")]
    clues = [facts.get("error"), *(incident["summary"] for incident in incidents), *output[-1:]]
    last_words = next(filter(None, clues), "it gave no answer in time")
    if "torch" not in facts:
        yield Finding("failed", "torch", f"cannot be used: {last_words}", _GET_TORCH)
        return
    yield Finding("ok", "torch", facts["torch"])
    prefix = "rankwatch: warning: "
    for warning in dict.fromkeys(line for line in output if line.startswith(prefix)):
        yield Finding("warning", "trial", warning.removeprefix(prefix))
    if "gloo" not in facts:
        advice = "Check that a job runs under plain torchrun, with this GLOO_SOCKET_IFNAME."
        yield Finding("failed", "Gloo", f"two ranks cannot form a group: {last_words}", advice)
    elif not facts["gloo"]:
        yield Finding("failed", "Gloo", "the hooks do not attach", _GET_TORCH)
    elif not facts["watched"]:
        advice = "Mend what the warning above names. RANKWATCH_PORTS needs a free port a rank."
        yield Finding("failed", "trial", "a job of two ranks runs unwatched", advice)
    else:
        yield Finding("ok", "Gloo", "the hooks attach")
        yield _judge_nccl(facts, last_words)
        yield from _judge_fault(facts, incidents, last_words)


def _judge_nccl(facts: dict[str, Any], last_words: str) -> Finding:
    if not facts["has_nccl"]:
        advice = "To train on GPUs, install a build of PyTorch for CUDA."
        return Finding("warning", "NCCL", "this torch has none", advice)
    if not facts["nccl"]:
        text = "the hooks do not attach, as where NCCL is linked in statically"
        return Finding("failed" if facts["gpus"] else "warning", "NCCL", text, _GET_TORCH)
    if not facts["gpus"]:
        advice = "If the job is to use GPUs, run this again on one of its hosts."
        return Finding("warning", "NCCL", "the hooks attach, but there is no GPU to try", advice)
    if "gpu" not in facts:
        advice = "Check the driver with nvidia-smi, and that the GPU has free memory."
        return Finding("failed", "NCCL", f"a collective on the GPU failed: {last_words}", advice)
    if facts["blind"]:
        text = f"{facts['gpu']} cannot mark the progress of calls, so hangs are left to torch"
        return Finding("warning", "NCCL", text, "Try a newer driver.")
    return Finding("ok", "NCCL", f"the hooks attach, and followed a collective on {facts['gpu']}")


def _judge_fault(facts: dict[str, Any], incidents: list[Any], last_words: str) -> Iterator[Finding]:
    if facts.get("fault") != ["unresponsive", [1]]:
        advice = "Check that keepers may connect to each other, and try `rankwatch drill`."
        yield Finding("failed", "faults", f"a frozen rank was not found: {last_words}", advice)
        return
    yield Finding("ok", "faults", "a frozen rank was found, and the other rank got Fault")
    cohorts = [
        cohort for incident in incidents for cohort in incident["cohorts"] if cohort["ranks"] == [1]
    ]
    if any(frame["function"] == "freeze" for cohort in cohorts for frame in cohort["stack"]):
        yield Finding("ok", "stacks", "can be read, even from a frozen rank")
    else:
        yield Finding(
            "warning",
            "stacks",
            "cannot be read from outside, so frozen ranks and data-loader workers show none",
            "Allow ptrace of children (kernel.yama.ptrace_scope 0 or 1; in a container, "
            "SYS_PTRACE). A very new Python may need a newer rankwatch.",
        )


def _lines(file: Path) -> list[str]:
    text = file.read_text(errors="replace") if file.exists() else ""
    return [line for line in text.splitlines() if line.strip()]


def _run_job(folder: Path) -> None:
    # Outside the package, the report takes the script for the user's own code.
    script = shutil.copy(Path(__file__).with_name("probe.py"), folder)
    options = ["--policy=raise", "--unresponsive=3s", f"--report-dir={folder}/reports"]
    command = [*settings.COMMAND, "exec", *options, script]
    env = settings.environment()
    env = {name: env[name] for name in env if name in _KEPT or not name.startswith("RANKWATCH_")}
    env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    # The user's dumps of real faults must not be overwritten.
    env["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    with open(folder / "output", "ab") as output, contextlib.ExitStack() as stack:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        keepers = []
        for rank in "01":
            place = {"RANK": rank, "LOCAL_RANK": rank}
            keeper = subprocess.Popen(command, env=env | place, start_new_session=True, **streams)
            keepers.append(stack.enter_context(keeper))
            # A killed keeper takes its worker along.
            stack.callback(keeper.kill)
        deadline = time.monotonic() + _TIMEOUT
        while (
            None in (ends := [keeper.poll() for keeper in keepers]) and time.monotonic() < deadline
        ):
            if ends != [None, None]:
                deadline = min(deadline, time.monotonic() + _LAST_STEPS)
            time.sleep(0.05)
