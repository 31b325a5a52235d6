"""Tests that run side by side never share a port."""

import subprocess
import sys
from pathlib import Path

from support.jobs import free_port, reserve


def test_a_port_that_is_not_bound_yet_is_given_to_nobody_else():
    port = free_port()
    assert not reserve(port)
    other = f"from support.jobs import reserve; print(reserve({port}))"
    answer = subprocess.check_output([sys.executable, "-c", other], cwd=Path(__file__).parent)
    assert answer.strip() == b"False"
