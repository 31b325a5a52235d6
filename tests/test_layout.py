"""What a move of a module would break without a word. `make lint` checks the imports."""

import re
import subprocess
import sys
from pathlib import Path

import rankwatch

PACKAGE = Path(rankwatch.__file__).parent
REPOSITORY = Path(__file__).parents[1]
#: Saves of format 1 have this name, and the unpickler translates it.
FORMER = "rankwatch._state.skeleton"


def is_a_module(name):
    name = re.sub(r"(?<=^rankwatch\._native)\..*", "", name)
    path = PACKAGE.joinpath(*name.split(".")[1:])
    return (path / "__init__.py").exists() or any(path.parent.glob(f"{path.name}.*"))


def test_each_module_that_a_string_names_exists():
    folders = [PACKAGE, REPOSITORY / "tests", REPOSITORY / "benchmarks"]
    named = {
        name
        for folder in folders
        for file in folder.rglob("*.py")
        for name in re.findall(r"""(?:["']|from )(rankwatch\._[a-z][\w.]*)""", file.read_text())
    }
    assert "rankwatch._worker.boot" in named
    assert {name for name in named if not is_a_module(name)} == {FORMER}


def imported_by(code):
    script = f"import sys; sys.path.append({str(PACKAGE.parent)!r}); {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-S", "-c", script], text=True).split())


def test_a_keeper_imports_only_the_command():
    added = imported_by("import rankwatch._cli") - imported_by("import importlib, os")
    assert added == {"rankwatch", "rankwatch._cli", "rankwatch._native"}


def test_no_call_but_state_and_fault_needs_torch():
    assert "torch" not in imported_by("from rankwatch import install, notify, on_fault, phase")
