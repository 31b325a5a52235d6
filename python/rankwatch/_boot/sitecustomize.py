"""Sets a worker up before its script starts, and then gets out of the way.

``rankwatch exec`` puts this folder first on ``PYTHONPATH``. Python itself then runs the script, so
``__main__``, ``sys.argv`` and tracebacks are as they would be without rankwatch.
"""

import os
import sys
from importlib import import_module, util


def _load(package: str) -> None:
    """The worker's interpreter need not be the one that rankwatch is installed in."""
    spec = util.spec_from_file_location("rankwatch", f"{package}/__init__.py")
    if "rankwatch" not in sys.modules and spec and spec.loader:
        sys.modules["rankwatch"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["rankwatch"])


def _boot() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # Under `exec -- COMMAND` there is no keeper yet, and the variable stays for the children.
    has_keeper = "_RANKWATCH_SOCKET" in os.environ or "_RANKWATCH_FORK_SERVER" in os.environ
    if has_keeper:
        _, colon, users = os.environ.pop("PYTHONPATH").partition(":")
        if colon:
            os.environ["PYTHONPATH"] = users

    try:
        if has_keeper:
            _load(os.path.dirname(here))
            import_module("rankwatch._worker.boot").start()
        elif sys.hexversion >= 0x030A0000:  # A launch line may run a tool with an older Python.
            _load(os.path.dirname(here))
            import_module("rankwatch._worker.boot").install()
    except Exception as error:
        print(f"rankwatch: warning: this process is not watched: {error!r}", file=sys.stderr)
        if "_RANKWATCH_FORK_SERVER" in os.environ:
            os._exit(1)

    this = sys.modules.pop("sitecustomize")
    try:
        if util.find_spec("sitecustomize"):
            import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


_boot()
