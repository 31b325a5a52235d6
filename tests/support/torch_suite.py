"""Runs PyTorch's own distributed tests on Gloo: `torch_suite.py watched|stock FOLDER [TEST...]`.

Each test, and each of its ranks, is forked from this process, so torch is imported once. A test
leaves what it printed in FOLDER/TEST/output, and its outcome in FOLDER/TEST/outcome.
"""

import gc
import inspect
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import unittest
from pathlib import Path

#: The tests mostly sleep.
SIDE_BY_SIDE = 4
#: The seconds after which a test's ranks are ended.
TIMEOUT = 90

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD="file://", CUDA_VISIBLE_DEVICES="")
gc.disable()

# ruff: noqa: E402
import torch._dynamo  # noqa: F401  (Every rank with a DDP model would import it.)
from torch.testing._internal import common_distributed

# It asks for 8 ranks, and the tests of subgroups that it guards need 3.
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test

gc.freeze()
gc.enable()

fork = multiprocessing.get_context("fork")
common_distributed.TIMEOUT_DEFAULT = TIMEOUT


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    is_watched = False

    def setUp(self):
        super().setUp()
        self._start_processes(fork.Process)

    def run_test(self, *arguments):
        native = sys.modules.get("rankwatch._native")
        assert bool(native and native.is_watched()) == self.is_watched
        super().run_test(*arguments)

    def _check_return_codes(self, test, *arguments):
        super()._check_return_codes(test, *arguments)
        # torch looks only at rank 0, and would miss another that rankwatch has ended.
        if test not in self.skip_return_code_checks:
            assert [rank.exitcode for rank in self.processes] == [0] * len(self.processes)


def needs_a_gpu(name):
    """Such a test would start its ranks only to skip itself."""
    return re.search(r"@skip_if_(no|lt_x)_gpu", inspect.getsource(getattr(Suite, name)))


def run_one(name, folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    distributed_test.INIT_METHOD = f"file://{folder}/store"
    with open("output", "a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    result = unittest.TextTestRunner().run(unittest.TestSuite([Suite(name)]))
    outcome = "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
    Path("outcome").write_text(outcome)
    for rank in multiprocessing.active_children():
        rank.kill()


def main(how, folder, *names):
    Suite.is_watched = how == "watched"
    everything = unittest.defaultTestLoader.getTestCaseNames(Suite)
    running = {}
    for name in names or [name for name in everything if not needs_a_gpu(name)]:
        if len(running) == SIDE_BY_SIDE:
            running.pop(multiprocessing.connection.wait(running)[0]).join()
        test = fork.Process(target=run_one, args=(name, Path(folder).absolute() / name))
        test.start()
        running[test.sentinel] = test
    for test in running.values():
        test.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
