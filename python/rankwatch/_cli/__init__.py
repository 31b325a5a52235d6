"""The ``rankwatch`` command. The parts that need torch come back here from Rust."""

import os
import sys

from .. import _native

# Each keeper runs this file, so whatever else the commands need is imported where it is used.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def main() -> None:
    if sys.argv[1:2] in (["report"], ["status"]):
        import signal

        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "_RANKWATCH_ADOPT" in os.environ and os.fork():
        os._exit(0)
    command, variables, arguments = _native.main(sys.argv[1:], sys.executable, _PACKAGE)
    os.environ.update(variables)
    if command == "doctor":
        from . import doctor

        sys.exit(doctor.main())
    _import_torch()
    if command == "run":
        from . import launcher

        launcher.run(arguments)
    elif command == "export":
        from . import export

        export.run(*arguments)
    else:
        from . import drill

        drill.run(*arguments)


def _import_torch() -> None:
    import gc

    # The collector would walk these objects again and again, and none of them becomes garbage.
    gc.disable()
    try:
        import torch  # noqa: F401
    except ImportError as error:
        from .._util.warn import fail

        fail(f"{sys.executable} cannot import torch ({error}): install PyTorch 2.8 or later there")
    gc.freeze()
    gc.enable()
