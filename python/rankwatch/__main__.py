"""``python -m rankwatch``. Keepers run this file by its path, with no site-packages."""

import os
import sys

if not __package__:
    package = os.path.dirname(os.path.realpath(__file__))
    sys.path = [entry for entry in sys.path if os.path.realpath(entry) != package]
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))

from rankwatch._cli import main

main()
