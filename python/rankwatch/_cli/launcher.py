"""Runs torchrun in this process, with ``rankwatch exec`` as each rank's program."""

import argparse
import os
import shutil
import sys

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.elastic.rendezvous.utils import (
    _parse_rendezvous_config,
    parse_rendezvous_endpoint,
)

from .._native import PREEMPTED
from .._util.paths import MAIN
from .._util.warn import fail, mask
from .keepers import Keepers
from .relay import relaying

HOLD = "_RANKWATCH_HOLD"
REGROUPING = "_RANKWATCH_REGROUPING"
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

    hold, regrouping = float(os.environ.pop(HOLD)), os.environ.pop(REGROUPING, None)
    given = _parse_rendezvous_config(options.rdzv_conf).get("read_timeout", "")
    read_timeout = int(given) if given.isdecimal() else _READ_TIMEOUT
    if regrouping and not options.no_python:
        _allow_regrouping(options, regrouping, hold, read_timeout)

    keeper = ["-S", MAIN, "exec"]
    program = ["--", script] if options.no_python else ["-u", *["-m"] * options.module, script]
    options.training_script_args = [*keeper, *program, *options.training_script_args]
    options.training_script = sys.executable
    options.no_python, options.module, options.run_path = True, False, False

    if options.rdzv_backend == "c10d" and options.max_restarts and options.nnodes not in _ONE_HOST:
        # A store that outlives an attempt holds the old ranks' addresses, and torchrun never tells
        # a host that joins later where it is.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    keepers = Keepers(hold)
    keepers.outlive_the_store(read_timeout)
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


def _allow_regrouping(
    options: argparse.Namespace, limits: str, hold: float, read_timeout: int
) -> None:
    """Where the hosts can never change, torchrun's agent is left as it is."""
    restarts, timeout = limits.split()
    least, most = torchrun.parse_min_max_nnodes(options.nnodes)
    is_dynamic = options.rdzv_backend in ("c10d", "etcd-v2") and not options.standalone
    if not (is_dynamic and most > 1 and (int(restarts) or least < most)):
        return
    from . import elastic

    script = os.path.realpath(options.training_script)
    folder = os.getcwd() if options.module else os.path.dirname(script)
    is_a_file = _parse_rendezvous_config(options.rdzv_conf).get("store_type") == "file"
    host = None if is_a_file else parse_rendezvous_endpoint(options.rdzv_endpoint, 0)[0]
    elastic.install(
        elastic.Settings(int(restarts), float(timeout), hold, read_timeout, folder, host)
    )
