"""What `make install` builds, and the repository itself, install and work outside the checkout."""

import os
import platform
import re
import subprocess
import sys
import tarfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def built(pattern):
    found = list(ROOT.glob(f"build/{pattern}"))
    assert len(found) == 1, "run `make install` first"
    return found[0]


def check(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Clean:
    """A new virtual environment, whose PATH holds nothing else."""

    def __init__(self, folder):
        self.folder = folder
        check(sys.executable, "-m", "venv", folder / "venv")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "RANKW"))}
        self.env["PATH"] = str(folder / "venv/bin")

    def run(self, *command, **env):
        return check(*command, cwd=self.folder, env=self.env | env)

    def build(self, source):
        # The checkout's own folder spares cargo the dependencies.
        target = os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))
        tools = {"PATH": os.environ["PATH"], "CARGO_TARGET_DIR": target}
        # Optimising rankwatch's own crates would take most of the time.
        crates = [
            f"rankwatch-{manifest.parent.name}" for manifest in ROOT.glob("crates/*/Cargo.toml")
        ]
        quick = (f"--config=profile.release.package.{crate}.opt-level=0" for crate in crates)
        tools["MATURIN_PEP517_ARGS"] = " ".join(quick)
        self.run(self.folder / "venv/bin/pip", "install", "--no-cache-dir", source, **tools)

    def assert_a_drill_passes(self):
        # torch is borrowed, and comes after this environment's own packages.
        (site,) = self.folder.glob("venv/lib/*/site-packages")
        (site / "torch.pth").write_text(str(Path(find_spec("torch").origin).parent.parent))
        where = self.run("python", "-c", "import rankwatch._native as it; print(it.__file__)")
        assert Path(where.strip()).is_relative_to(site)
        assert "Drill passed" in self.run("rankwatch", "drill", "died")


@pytest.fixture
def clean(tmp_path):
    return Clean(tmp_path)


def test_the_wheel_fits_every_python_and_holds_the_whole_package():
    wheel = built("*.whl")
    tags = rf"cp310-abi3-manylinux_2_\d+_{platform.machine()}"
    assert re.fullmatch(rf"rankwatch-[\d.]+-{tags}\.whl", wheel.name)
    sources = [path for path in (ROOT / "python").rglob("*") if path.suffix in (".py", ".pyi")]
    wanted = {str(path.relative_to(ROOT / "python")) for path in sources}
    wanted |= {"rankwatch/py.typed", "rankwatch/_native.abi3.so"}
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == wanted


def test_the_sdist_holds_the_locked_sources_and_nothing_built():
    with tarfile.open(built("*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    crates = {str(path.relative_to(ROOT)) for path in ROOT.glob("crates/*/src/**/*.rs")}
    assert names >= {"Cargo.lock", "LICENSE", "crates/report/templates/page.html", *crates}
    assert [name for name in names if name.endswith((".so", ".pyc"))] == []


def test_a_drill_runs_from_the_wheel_with_no_rust(clean):
    wheel = built("*.whl")
    clean.run("pip", "install", "--no-index", wheel)
    assert clean.run("rankwatch", "--version") == f"rankwatch {wheel.name.split('-')[1]}\n"
    assert "\x1b[" in clean.run("rankwatch", "--help", CLICOLOR_FORCE="1", NO_COLOR="")
    assert "\x1b[" not in clean.run("rankwatch", "--help", CLICOLOR_FORCE="1", NO_COLOR="1")
    clean.assert_a_drill_passes()


@pytest.mark.slow
def test_a_drill_runs_from_a_git_url(clean, tmp_path):
    # The files as they are now, so that nothing older is left in the shared target folder.
    repository = tmp_path / "rankwatch.git"
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    check("git", "init", "--bare", repository)
    check(*git, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    check(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT)
    clean.build(f"git+{repository.as_uri()}")
    clean.assert_a_drill_passes()


@pytest.mark.slow
def test_a_drill_runs_from_the_sdist(clean):
    clean.build(built("*.tar.gz"))
    clean.assert_a_drill_passes()
