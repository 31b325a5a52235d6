"""Runs torchrun in this process, with ``rankwatch exec`` as each rank's program."""

import os
import shutil
import sys

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config

from .._native import PREEMPTED
from .._util.paths import MAIN
from .._util.warn import fail, mask
from .keepers import Keepers
from .relay import relaying

HOLD = "_RANKWATCH_HOLD"
#: torchrun's default, in seconds.
_READ_TIMEOUT = 60
_ONE_HOST = ("1", "1:1")


def run(arguments: list[str]) -> None:
    parser = torchrun.get_args_parser()
    parser.prog = "rankwatch run"
    parser.usage = "rankwatch run [OPTIONS] [TORCHRUN'S OPTIONS] SCRIPT [ARGS]..."
    options = parser.parse_args(arguments)
    script = options.training_script
    if options.no_python and options.module:
        fail("--no-python and -m do not go together")
    if options.no_python and not shutil.which(script):
        fail(f"cannot start {script}: there is no such program")
    if not (options.module or options.no_python or os.path.exists(script)):
        fail(f"cannot open the script {script}: No such file or directory")

    keeper = ["-S", MAIN, "exec"]
    program = ["--", script] if options.no_python else ["-u", *["-m"] * options.module, script]
    options.training_script_args = [*keeper, *program, *options.training_script_args]
    options.training_script = sys.executable
    options.no_python, options.module, options.run_path = True, False, False

    if options.rdzv_backend == "c10d" and options.max_restarts and options.nnodes not in _ONE_HOST:
        # A store that outlives an attempt holds the old ranks' addresses, and torchrun never tells
        # a host that joins later where it is.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    keepers = Keepers(hold=float(os.environ.pop(HOLD)))
    read_timeout = _parse_rendezvous_config(options.rdzv_conf).get("read_timeout", "")
    keepers.outlive_the_store(int(read_timeout) if read_timeout.isdecimal() else _READ_TIMEOUT)
    try:
        # A scheduler may have asked torchrun for an error file of its own.
        asked = "TORCHELASTIC_ERROR_FILE" in os.environ
        with relaying():
            (record(torchrun.run) if asked else torchrun.run)(options)
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        if "rankwatch: " not in str(failure.message):
            # With no verdict above it, torchrun's table is all there is to go by.
            print(mask(str(ChildFailedError(script, error.failures))), file=sys.stderr)
        sys.exit(1)
    except api.SignalException as error:
        stopped = f"rankwatch: stopped by {error.sigval.name}"
        sys.exit(PREEMPTED if keepers.were_preempted() else stopped)
