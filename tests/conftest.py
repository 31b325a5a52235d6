import shutil

import pytest

pytest.register_assert_rewrite("support")

from support.jobs import Job  # noqa: E402


@pytest.fixture
def start(tmp_path):
    """Starts a job, and kills whatever is left of it after the test."""
    jobs = []

    def start(body, *options, **more):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", body, *options, **more))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()


@pytest.fixture
def run(start):
    return lambda *arguments, **more: start(*arguments, **more).finish()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("there is no NVIDIA GPU here")
