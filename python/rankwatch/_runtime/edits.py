"""Before the job stops for `rankwatch restart`, sees whether the edited files compile."""

import os
import sys
import sysconfig
import warnings
from types import ModuleType

from .. import _native
from .._util.stacks import encodable


def answer_any_request() -> None:
    """Unless it is refused here, the commit that follows is one to stop at."""
    if (number := _native.take_restart_request()) is not None:
        _native.answer_restart_request(number, _problem())


def file_of(module: object) -> str | None:
    """Reads no attribute, which a lazy module would take for its first use."""
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def _problem() -> str | None:
    script, library = file_of(sys.modules.get("__main__")), sysconfig.get_path("stdlib") + "/"
    files = {file for module in list(sys.modules.values()) if (file := file_of(module))}
    for file in sorted(files):
        is_own = "-packages/" not in file and not file.startswith(library)
        if not (is_own and file.endswith(".py")):
            continue
        try:
            with open(file, "rb") as source, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(source.read(), file, "exec", dont_inherit=True)
        except SyntaxError as error:
            return encodable(f"{file}:{error.lineno or 1}: {type(error).__name__}: {error.msg}")
        except (OSError, ValueError) as error:
            # A module may be gone because the script no longer needs it.
            if file == script and os.path.isdir(os.path.dirname(file)):
                return encodable(f"{file} cannot be read: {error}")
    return None
