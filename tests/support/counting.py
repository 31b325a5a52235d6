"""A job whose State is a running sum over all ranks, so that a lost or repeated step shows."""

import contextlib
import shutil

from kit import *  # noqa: F403
from kit import dist, init, note, ones, os, rank, rankwatch, size, time

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def count(steps, before_step=lambda step: None, pause=0.0):
    init(connect=False)
    state = rankwatch.State(step=0, total=ones(1) * 0)
    note("resumed", step=state.step, attempt=attempt)
    while state.step < steps:
        dist.barrier()  # No rank fails before the others have made the last commit.
        before_step(state.step)
        part = ones(1) * (state.step + rank)
        dist.all_reduce(part)
        state.total += part
        state.step += 1
        note("step", step=state.step)
        state.commit()
        time.sleep(pause)
    expected = sum(step + rank for step in range(steps) for rank in range(size))
    note("done", is_right=state.total.item() == expected)
    return state


def put_a_file_in_place_of(state_dir):
    """Makes every save fail. The keeper may make the folder again at any moment, for its lock."""
    while not state_dir.is_file():
        shutil.rmtree(state_dir, ignore_errors=True)
        with contextlib.suppress(IsADirectoryError):
            state_dir.write_text("in the way")
