"""The ``rankwatch`` command. The parts that need torch come back here from Rust."""

import os
import sys

from . import TYPE_CHECKING, _native

if TYPE_CHECKING:
    from typing import NoReturn

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def main() -> None:
    if sys.argv[1:2] in (["report"], ["status"]):
        import signal

        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "_RANKWATCH_ADOPT" in os.environ and os.fork():
        os._exit(0)
    command, variables, arguments = _native.main(sys.argv[1:], sys.executable, PACKAGE)
    os.environ.update(variables)
    if command == "doctor":
        from . import _doctor

        sys.exit(_doctor.main())
    _import_torch()
    if command == "run":
        from . import _launcher

        _launcher.run(arguments)
    else:
        from . import _drill

        _drill.run(*arguments)


def _import_torch() -> None:
    import gc

    # The collector would walk these objects again and again, and none of them becomes garbage.
    gc.disable()
    try:
        import torch  # noqa: F401
    except ImportError as error:
        fail(f"{sys.executable} cannot import torch ({error}): install PyTorch 2.8 or later there")
    gc.freeze()
    gc.enable()


def fail(message: str) -> "NoReturn":
    from ._warn import say

    say(f"error: {message}")
    sys.exit(2)
