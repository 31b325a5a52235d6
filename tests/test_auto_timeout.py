"""`--timeout auto` acts on a stuck rank, and not on a slow one. The simulator has the rules."""

import pytest

pytestmark = pytest.mark.slow

#: Rank 0 takes its time, while rank 1 waits. The jobs spend that time side by side.
JOB = """
init()
for _ in range(3):
    dist.all_reduce(ones())
with handler():
    if rank == 0:
        note("late")
        {}
    dist.all_reduce(ones())
"""

SLOW_FILES = """
class SlowFile:
    def write(self, data):
        time.sleep(max(0, until - time.monotonic()))

    def flush(self):
        pass

def into_a_library():
    torch.save(ones(), SlowFile())

def into_the_kernel():
    os.mkfifo("pipe")
    def read():
        with open("pipe", "rb") as pipe:
            time.sleep(50)
            pipe.read()
    threading.Thread(target=read).start()
    Path("pipe").write_bytes(bytes(1 << 20))
"""


def test_a_stuck_rank_is_found_and_a_slow_checkpoint_is_left_alone(start):
    def job(line):
        options = ["--timeout=auto", "--warn-after=never"]
        return start(SLOW_FILES + JOB.format(line), *options, ranks=2)

    stuck = job("threading.Event().wait()  # stuck")
    slow = [job("until = time.monotonic() + 50; into_a_library()"), job("into_the_kernel()")]
    stuck.finish().assert_fault("timeout", [0], heard_by=[0, 1])
    assert stuck.place("# stuck") in stuck.incident["summary"]
    for healthy in slow:
        healthy.finish().assert_healthy()
        assert healthy.noted("passed") == [0, 1]
