"""Starts the scripts in `frameworks/`, and compares what they did."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from .jobs import RANKWATCH, free_port

SCRIPTS = Path(__file__).parent / "frameworks"
_PROGRAMS = Path(sys.executable).parent
_PACKAGES = {"trainer": "transformers"}


class Trainings:
    """The jobs of one test. A mishap happens once in all of them together."""

    def __init__(self, start, folder, framework, backend="gloo", ranks=2, **recipe):
        package = _PACKAGES.get(framework, framework)
        if not all(map(importlib.util.find_spec, [package, "transformers"])):
            pytest.skip(f"{package} is not installed")
        self._start, self._folder, self._framework = start, folder, framework
        self._backend, self._recipe = backend, {"ranks": ranks, **recipe}

    def start(self, *options, launcher="run", env=None, **recipe):
        recipe = self._recipe | recipe
        path = [str(SCRIPTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        path = ":".join(map(os.path.abspath, [SCRIPTS.parent, *":".join(path).split(":")]))
        variables = {"RECIPE": json.dumps(recipe), "MISHAPS": str(self._folder), "PYTHONPATH": path}
        return self._start(
            (SCRIPTS / f"with_{self._framework}.py").read_text(),
            *options,
            prelude="",
            launcher=launcher,
            ranks=recipe["ranks"],
            backend=self._backend,
            env=variables | (env or {}),
        )

    def run(self, *options, **more):
        return self.start(*options, **more).finish()

    def undisturbed(self, **more):
        """Without rankwatch and without the callback."""
        job = self.run(launcher="python", callback=False, mishaps=[], **more)
        assert set(job.statuses) == {0}
        assert len(job.results) == job.ranks * self._recipe.get("stages", 1)
        return job


def own_launcher(framework):
    """The start of the framework's own launch line, for two ranks."""
    port = free_port()
    if framework == "lightning":
        return [sys.executable]
    if framework == "deepspeed":
        return [
            sys.executable,
            "-m",
            "deepspeed.launcher.runner",
            "--num_gpus=2",
            f"--master_port={port}",
        ]
    # Only in this mode does it start several processes itself. The scripts then choose the CPU.
    shape = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    return [str(_PROGRAMS / "accelerate"), "launch", *shape]


def around(framework, *options):
    return [*RANKWATCH, "exec", *options, "--", *own_launcher(framework)]


def inside(framework):
    return [*own_launcher(framework), "--no_python", str(_PROGRAMS / "rankwatch"), "exec"]


def resumed_after(*jobs):
    return [int(it.split()[-1]) for job in jobs for it in job.said("training resumes after step")]


def epochs(*jobs):
    """The metrics of each rank's epochs in Lightning. One that is redone must not differ."""
    notes = (it for job in jobs for it in job.notes("epoch"))
    return {json.dumps(it, sort_keys=True) for it in notes}


def faults(job):
    return [(it["kind"], it["culprits"]) for it in sorted(job.incidents, key=lambda it: it["time"])]
