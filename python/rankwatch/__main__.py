"""``python -m rankwatch``. Keepers run this file by its path, with no site-packages."""

import os
import sys

if not __package__:
    sys.path.append(os.path.dirname(sys.path.pop(0)))

from rankwatch._cli import main

main()
