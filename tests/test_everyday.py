"""Debuggers, progress bars and data loaders behave as they do without rankwatch."""

import subprocess
import sys
import time

import pytest
from support.jobs import eventually

ON_A_TERMINAL = [
    *(sys.executable, "-c"),
    "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))",
]


def type_at_prompts(job, lines):
    for count, line in enumerate(lines, 1):
        eventually(lambda count=count: job.stdout.count("(Pdb) ") == count, f"prompt {count}")
        # Longer than the job's limits.
        time.sleep(2 if line == "continue\n" else 0)
        job.processes[0].stdin.write(line.encode())
        job.processes[0].stdin.flush()


@pytest.mark.slow
def test_a_session_at_a_terminal_reads_the_same(start):
    body = """
        from tqdm import tqdm

        init()
        shape = {"bar_format": "{bar} {n}/{total}", "mininterval": 0, "ncols": 30, "nrows": 9}
        # `None` turns the bar off unless it goes to a terminal.
        for step in tqdm(range(3), disable=None if rank == 0 else True, **shape):
            dist.all_reduce(x := ones())
        if rank == 0:
            breakpoint()
        dist.all_reduce(x)
        dist.breakpoint(0)
        dist.destroy_process_group()
    """
    typed = ["p x.tolist()\n", "\x03", "where\n", "continue\n", "up\n", "p x.sum()\n", "continue\n"]
    screens = []
    for launcher, limits in [("exec", ["--timeout=1500ms"]), ("python", [])]:
        more = {"launcher": launcher, "prefix": ON_A_TERMINAL, "stdin": subprocess.PIPE}
        job = start(body, *limits, ranks=2, **more)
        type_at_prompts(job, typed)
        job.finish().assert_healthy()
        screens.append(job.stdout.replace(str(job.folder), ""))
    assert screens[0] == screens[1]
    assert all(text in screens[0] for text in ["3/3", "[2.0, 2.0, 2.0, 2.0]", "tensor(16.)"])


@pytest.mark.slow
def test_forked_and_spawned_data_loaders_give_the_same_batches_and_errors(run):
    body = """
        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 5

            def __getitem__(self, index):
                if index == 4:
                    raise ValueError("this sample is corrupt")
                blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
                return torch.rand(2) + len(blocked)

        if __name__ == "__main__":
            init()
            torch.manual_seed(rank)
            for method in ("fork", "spawn", "forkserver"):
                loader = torch.utils.data.DataLoader(
                    Noise(), num_workers=1, multiprocessing_context=method, persistent_workers=True
                )
                seen = []
                for epoch in range(2):
                    try:
                        for batch in loader:
                            dist.all_reduce(batch)
                            seen.append(batch.tolist())
                    except ValueError as error:
                        seen.append(str(error).splitlines()[-1])
                note("result", name=method, value=seen)
            dist.destroy_process_group()
    """
    watched, stock = run(body, ranks=2), run(body, ranks=2, launcher="python")
    watched.assert_healthy()
    assert (watched.results, watched.stderr) == (stock.results, stock.stderr)
    assert [len(seen) for _, _, seen in watched.results] == [10] * 6
