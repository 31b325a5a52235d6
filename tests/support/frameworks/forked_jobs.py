"""Runs jobs of `with_sharding.py` one after another, with the slow imports made only once.

Each of the recipe's `jobs` is a recipe with a `folder` and a `port`. One with a `state` folder is
watched through `install()`. The folder gets the job's notes, its output and its ranks' statuses.
"""

import importlib
import json
import os
import runpy
from pathlib import Path

import recipe

IMPORTS = {"trainer": "transformers.trainer", "lightning": "lightning.pytorch", "zero": "deepspeed"}
jobs = recipe.options.pop("jobs")


def become(job, rank):
    recipe.options.update(job)
    recipe.folder = Path(job["folder"])
    os.chdir(recipe.folder)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    place = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": job["port"], "MISHAPS": job["folder"]}
    place |= {"WORLD_SIZE": job["ranks"], "LOCAL_WORLD_SIZE": job["ranks"]}
    os.environ.update({name: str(value) for name, value in place.items()})
    if "state" in job:
        import rankwatch

        os.environ["RANKWATCH_STATE_DIR"] = job["state"]
        rankwatch.install()
    runpy.run_module("with_sharding")


def main():
    for job in jobs:
        for word in filter(IMPORTS.get, (job["framework"], job["sharder"][:-1])):
            importlib.import_module(IMPORTS[word])
        os.makedirs(job["folder"])
        children = []
        for rank in range(job["ranks"]):
            if not (child := os.fork()):
                return become(job, rank)
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        Path(job["folder"], "statuses").write_text(json.dumps(statuses))


main()
