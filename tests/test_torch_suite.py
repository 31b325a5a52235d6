"""What passes of PyTorch's own distributed tests passes under rankwatch too."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import RANKWATCH, environment_for

SUITE = Path(__file__).parent / "support/torch_suite.py"


def outcomes(folder, how, names=()):
    prefix = [*RANKWATCH, "exec", "--"] if how == "watched" else []
    command = [*prefix, sys.executable, SUITE, how, folder / how, *names]
    subprocess.run(command, env=environment_for(folder), cwd=folder, check=True, timeout=1800)
    found = {test.name: test / "outcome" for test in (folder / how).iterdir()}
    return {name: file.read_text() if file.exists() else "failed" for name, file in found.items()}


@pytest.mark.slow
def test_the_cpu_tests_of_torchs_distributed_suite(tmp_path):
    watched = outcomes(tmp_path, "watched")
    failed = sorted(name for name, outcome in watched.items() if outcome == "failed")
    stock = outcomes(tmp_path, "stock", failed) if failed else {}
    broken = [name for name in failed if stock[name] != "failed"]
    for name in broken:
        print(f"--- {name}\n{(tmp_path / 'watched' / name / 'output').read_text()[-4000:]}")
    assert broken == []
    assert list(watched.values()).count("passed") > 100
