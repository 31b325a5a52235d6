"""Where rankwatch's own files lie."""

import os

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
#: Runs the command with no site-packages, as keepers do.
MAIN = os.path.join(_PACKAGE, "__main__.py")
