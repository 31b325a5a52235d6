"""Runs a job of ``recovery.py`` in the `inprocess` wrapper of nvidia-resiliency-ext 0.4.

Usage: ``recovery_inprocess.py RANKS SCRIPT ARGUMENTS``. The wrapper does not replace a killed
process, so spare ones wait from the start. All its intervals are 10 ms. Run it in a network
namespace: its stores look up host names, for which a slow name server adds seconds.
"""

import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
from datetime import timedelta

#: So many kills can be measured.
SPARES = 3


def launch(ranks: int) -> None:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(SPARES + 2)]
    ports = [str(probe.getsockname()[1]) for probe in probes]
    for probe in probes:
        probe.close()
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ports.pop()}
    shared |= {"WORLD_SIZE": str(ranks + SPARES), "BENCH_PORTS": " ".join(ports)}
    workers = [
        subprocess.Popen([sys.executable, *sys.argv], env=shared | {"RANK": str(rank)})
        for rank in range(ranks + SPARES)
    ]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        workers[0].wait()
    finally:
        for worker in workers:
            worker.kill()


def work(ranks: int) -> None:
    # What the script would import in its first step, so that a spare has it too.
    import torch._dynamo  # noqa: F401
    from nvidia_resiliency_ext import inprocess

    def attempt(call: inprocess.CallWrapper) -> None:
        # The last attempt's store may live on, with its keys.
        os.environ["MASTER_PORT"] = os.environ["BENCH_PORTS"].split()[call.iteration]
        runpy.run_path(sys.argv[0], run_name="__main__")

    brief = timedelta(milliseconds=10)
    assignments = inprocess.rank_assignment
    wrapper = inprocess.Wrapper(
        store_kwargs={"port": int(os.environ["MASTER_PORT"])},
        rank_assignment=inprocess.Compose(
            assignments.MaxActiveWorldSize(ranks), assignments.ShiftRanks()
        ),
        monitor_thread_interval=brief,
        monitor_process_interval=brief,
        progress_watchdog_interval=brief,
        heartbeat_interval=brief,
        last_call_wait=brief,
    )
    del sys.argv[:2]
    # It collects garbage before each attempt.
    gc.freeze()
    # It fills in the argument, by its annotation.
    wrapper(attempt)(None)


if __name__ == "__main__":
    (work if "BENCH_PORTS" in os.environ else launch)(int(sys.argv[1]))
