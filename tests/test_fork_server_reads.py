"""The fork server knows which variables its imports have read."""

import os
import subprocess
import sys

LIBRARY = """
import os
copies = dict(os.environ), os.environ.copy(), {**os.environ}, [*os.environ.items()]
os.environ["BY_INDEX"], os.environb[b"BY_BYTES"], os.getenv("BY_GETENV"), "BY_IN" in os.environ
try:
    os.environ["BY_ABSENT"]
except KeyError:
    pass
"""
FORK_SERVER = """
import os
from rankwatch._runtime.import_notes import Note, origin_of
from rankwatch._worker.fork_server.preload import Preload

preloaded = Preload()
preloaded.follow(Note("timm", origin_of("timm"), dict(os.environ), ".", [0], []))
print(*sorted(preloaded.batches[0].reads))
"""


def test_each_way_to_read_a_variable_counts_and_a_copy_of_all_does_not(tmp_path):
    (tmp_path / "timm.py").write_text(LIBRARY)
    env = os.environ | {"BY_INDEX": "1", "BY_BYTES": "1"}
    reads = subprocess.check_output([sys.executable, "-c", FORK_SERVER], cwd=tmp_path, env=env)
    assert reads.split() == [b"BY_ABSENT", b"BY_BYTES", b"BY_GETENV", b"BY_IN", b"BY_INDEX"]
