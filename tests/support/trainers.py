"""Starts the scripts in `frameworks/`, and compares what they did."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from .jobs import TIMEOUT, eventually, free_port
from .manual import ROOT

SCRIPTS = Path(__file__).parent / "frameworks"
_PROGRAMS = Path(sys.executable).parent
_DEEPSPEED = "deepspeed.launcher.runner"
_PACKAGES = {"trainer": "transformers"}


class Trainings:
    """The jobs of one test. A mishap happens once in all of them together."""

    def __init__(self, start, folder, framework, backend="gloo", ranks=2, **recipe):
        package = _PACKAGES.get(framework, framework)
        if not all(map(importlib.util.find_spec, [package, "transformers"])):
            pytest.skip(f"{package} is not installed")
        self._start, self._folder, self._framework = start, folder, framework
        self._backend, self._recipe = backend, {"ranks": ranks, "framework": framework, **recipe}

    def start(self, *options, launcher="run", env=None, **recipe):
        recipe = self._recipe | recipe
        path = [str(SCRIPTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        path = ":".join(map(os.path.abspath, [SCRIPTS.parent, *":".join(path).split(":")]))
        variables = {"RECIPE": json.dumps(recipe), "MISHAPS": str(self._folder), "PYTHONPATH": path}
        # A progress bar leaves its line open, and rankwatch's next one would be missed.
        variables["TQDM_DISABLE"] = "1"
        # Lightning starts its second rank late, and that rank's imports can be slow.
        variables["RANKWATCH_WARN_AFTER"] = "never"
        script = recipe.get("script", f"with_{self._framework}")
        return self._start(
            (SCRIPTS / f"{script}.py").read_text(),
            *options,
            prelude="",
            launcher=launcher,
            ranks=recipe["ranks"],
            backend=self._backend,
            env=variables | (env or {}),
        )

    def run(self, *options, **more):
        job = self.start(*options, **more)
        eventually(lambda: None not in job.statuses, "the job to end", 3 * TIMEOUT)
        # A sidecar writes the last save after its rank has gone.
        eventually(lambda: not job.living(), "the job's last process to end")
        return job

    def undisturbed(self, **more):
        """Without rankwatch and without the callback."""
        job = self.run(launcher="python", callback=False, mishaps=[], **more)
        assert set(job.statuses) == {0}
        assert len(job.results) == job.ranks * self._recipe.get("stages", 1)
        return job


def _documented(framework, column):
    """A launch line from the manual's table, for two ranks and without the script."""
    name = "accelerate" if framework == "trainer" else framework
    rows = (ROOT / "docs/frameworks.md").read_text().lower().splitlines()
    (row,) = (row for row in rows if row.startswith(f"| {name}") and "train.py" in row)
    words = row.split("|")[column].strip(" `").removesuffix(" train.py").split()
    port = free_port()
    here = {
        "rankwatch": [str(_PROGRAMS / "rankwatch")],
        "python": [sys.executable],
        "accelerate": [str(_PROGRAMS / "accelerate")],
        # Only in this mode does it start several processes. The scripts then choose the CPU.
        "launch": ["launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"],
        "deepspeed": [sys.executable, "-m", _DEEPSPEED, "--num_gpus=2", f"--master_port={port}"],
        "8": ["2", "--master-addr=127.0.0.1", f"--master-port={port}"],
    }
    return [part for word in words for part in here.get(word, [word])]


def watching(framework):
    return _documented(framework, 2)


def restarting(framework):
    """Allows three restarts."""
    return _documented(framework, 3)


def resumed_after(*jobs):
    return [
        int(line.split()[-1]) for job in jobs for line in job.said("training resumes after step")
    ]


def epochs(*jobs):
    """The metrics of each rank's epochs in Lightning. One that is redone must not differ."""
    notes = (note for job in jobs for note in job.notes("epoch"))
    return {json.dumps(note, sort_keys=True) for note in notes}


def faults(job):
    return [
        (incident["kind"], incident["culprits"])
        for incident in sorted(job.incidents, key=lambda incident: incident["time"])
    ]
