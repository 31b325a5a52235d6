"""One rank of commit_cost.py: the example's training step, timed whenever it is given a turn."""

import json
import runpy
import socket
import sys
import time
from pathlib import Path

import rankwatch
import torch
from rankwatch import _native

#: Steps at the start of a turn, in which the GPU's clock settles and the copies get under way.
UNTIMED = 2


def main(address: str, parallel: str, size_name: str, batch: str) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt2.py"))
    size, device = example["SIZES"][size_name], example["join_job"]()
    torch.manual_seed(0)
    with device:
        model = example["spread"](example["GPT2"](size), parallel)
        rows = torch.randint(size.vocabulary, (int(batch), size.context + 1))
    # What a step costs in power, and so in time, must not drift with the weights.
    optimizer = example["make_optimizer"](model, 1e-9)
    state = None

    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        for line in connection.makefile():
            steps, after = json.loads(line)
            if state is None and "commit" in after:
                state = rankwatch.State(model=model, optimizer=optimizer)
            times = []
            for _ in range(UNTIMED + steps):
                loss = example["learn"](model, optimizer, rows, clip=0)
                for action in after:
                    state.commit() if state is not None and action == "commit" else loss.item()
                times.append(time.perf_counter())
            if state is not None:
                # A copy that lags must not slow the next turn, which may be the other job's.
                while _native.await_count(1) == "pending" or not _native.await_hosts():
                    pass
            if device.type == "cuda":
                # The other job takes its turn on the same GPU.
                torch.cuda.empty_cache()
            connection.sendall(f"{(times[-1] - times[UNTIMED - 1]) / steps}\n".encode())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
