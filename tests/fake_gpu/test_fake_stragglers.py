"""A straggler on NCCL, and what NVML says of its GPU."""

import pytest
from support.jobs import eventually

HEAT, POWER_CAP, IDLE = 0x20, 0x4, 0x1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reasons", "ending"),
    [
        (HEAT | POWER_CAP, "is throttled by heat and its power cap, to 1200 of 1980 MHz."),
        (IDLE, None),
    ],
)
def test_a_straggler_is_named_with_its_gpus_throttling(start, health, reasons, ending):
    health.set(throttle_reasons=reasons, clock=1200)
    body = """
    init()
    stop = 0
    while not stop:
        time.sleep(0.06 * (rank == 1))  # culprit
        votes = ones(value=(folder / "stop").exists())
        dist.all_reduce(votes)
        stop = votes.cpu()[0]
    """
    job = start(body, env=health.env)
    (line,) = eventually(lambda: job.said("straggler: rank 1 "), "a straggler")
    (job.folder / "stop").touch()
    assert set(job.finish().statuses) == {0} and job.incidents == []
    place = f"at {job.place('# culprit')}."
    assert line.endswith(f"{place} {health.UUID} {ending}" if ending else place)
