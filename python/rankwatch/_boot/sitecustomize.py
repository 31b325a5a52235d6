"""Connects a worker to its keeper before the script starts, and then gets out of the way.

The keeper puts this folder first on ``PYTHONPATH``. Python itself then runs the script, so
``__main__``, ``sys.argv`` and tracebacks are as they would be without rankwatch.
"""

import os
import sys
from importlib import import_module, util


def _boot() -> None:
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    _, colon, users = os.environ.pop("PYTHONPATH").partition(":")
    if colon:
        os.environ["PYTHONPATH"] = users

    try:
        # The worker's interpreter need not be the one that rankwatch is installed in.
        spec = util.spec_from_file_location("rankwatch", f"{os.path.dirname(here)}/__init__.py")
        if "rankwatch" not in sys.modules and spec and spec.loader:
            sys.modules["rankwatch"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["rankwatch"])
        import_module("rankwatch._worker").start()
    except Exception as error:
        print(f"rankwatch: warning: this rank is not watched: {error!r}", file=sys.stderr)

    this = sys.modules.pop("sitecustomize")
    try:
        if util.find_spec("sitecustomize"):
            import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


_boot()
