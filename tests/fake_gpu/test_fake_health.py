"""A host fails its check on evidence of bad hardware, and on nothing else."""

import socket

import pytest
from rankwatch._cli.doctor import health as doctor

#: Each attempt changes the GPU's health as `TURNS` says, and fails. One past the last ends well.
JOB = """
files = Path(os.environ["FAKE_GPU_HEALTH"])

def await_count(name, count):
    (files / name).touch()
    while len((files / name).read_text().split()) < count:
        time.sleep(0.01)

init()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
note("began")
await_count("asked", 1)
await_count("computed", attempt)
if attempt < len(TURNS):
    for name, value in TURNS[attempt].items():
        with open(files / name, "a" if name == "xids" else "w") as file:
            print(value, file=file)
    raise RuntimeError(f"attempt {attempt}")
"""


@pytest.fixture
def train(run, health):
    def train(*turns, options=(), ending=""):
        body = f"TURNS = {turns!r}\n{JOB}{ending}"
        return run(body, "--restarts=5", *options, ranks=1, env=health.env)

    return train


def assert_unhealthy(job, health, words):
    assert 0 not in job.statuses
    (found,) = [incident for incident in job.incidents if incident["kind"] == "unhealthy"]
    assert found["culprits"] == [0]
    for part in [socket.gethostname(), health.UUID, words]:
        assert part in found["summary"]


def test_old_errors_and_a_scripts_bugs_pass_and_a_grave_xid_behind_them_does_not(train, health):
    health.set(ecc=7, xids=79)
    job = train({"xids": "13 31 43"}, {"xids": "13 " * 100 + "95"})
    assert job.noted("began") == [0, 0]
    assert_unhealthy(job, health, "Xid 13, Xid 95, 0 new uncorrected ECC errors")
    assert job.said("warning: GPU") == []


@pytest.mark.slow
def test_a_driver_that_hangs_is_passed_over_and_new_ecc_errors_are_not(train, health):
    ending = "await_count('asked', 2)\n(files / 'ecc').write_text('2')\nraise RuntimeError"
    ending = f"(files / 'hangs').unlink()\n{ending}"
    job = train({"hangs": 1}, options=["--unresponsive=3s"], ending=ending)
    assert len(job.said(f"NVML's check of {health.UUID} gave no answer")) == 1
    assert_unhealthy(job, health, "2 new uncorrected ECC errors")


@pytest.mark.slow
def test_a_wrong_answer_ends_the_attempt_that_began_beside_it(train, health):
    job = train({"wrong_blocks": 3}, ending="while True: dist.all_reduce(ones()); time.sleep(0.1)")
    assert_unhealthy(job, health, "got 3 of 524288 answers wrong")


@pytest.mark.parametrize(
    ("files", "grades", "words"),
    [
        ({}, "ok ok", "gave the known answer"),
        ({"ecc": 5, "xids": 79}, "ok ok", "no sign of bad hardware"),
        ({"old_driver": 1, "recovery_action": 1}, "ok ok", "no sign of bad hardware"),
        ({"no_nvml": 1}, "warning ok", "NVML cannot tell"),
        ({"mig": 1}, "warning ok", "NVML cannot tell"),
        ({"nvml_error": 999}, "ok ok", "no ECC counters"),
        ({"recovery_action": 3}, "warning ok", "traffic between GPUs"),
        ({"recovery_action": 4}, "warning ok", "drained and reset"),
        ({"compute_mode": 3}, "ok warning", "exclusive mode"),
        ({"cuda_error": 2}, "ok warning", "could not run"),
        ({"cuda_error": 700}, "ok warning", "illegal memory access"),
        ({"wrong_blocks": 1 << 20}, "ok warning", "same wrong answer everywhere"),
        ({"recovery_action": 1}, "failed ok", "reset of the GPU"),
        ({"recovery_action": 2}, "failed ok", "reboot of the host"),
        ({"nvml_error": 15}, "failed ok", "fallen off the bus"),
        ({"cuda_error": 214}, "ok failed", "uncorrectable ECC error"),
        ({"wrong_blocks": 1}, "ok failed", "got 1 of"),
    ],
    ids=str,
)
def test_the_doctor_grades_nvml_and_the_computation(health, monkeypatch, files, grades, words):
    health.set(**files)
    for name, value in health.env.items():
        monkeypatch.setenv(name, value)
    findings = [*doctor.examine()]
    assert [finding.grade for finding in findings] == grades.split()
    assert all(finding.text.startswith(health.UUID) for finding in findings)
    assert words in str(findings)
