"""A job on two hosts, which are network namespaces with host names of their own."""

import json
import os
import shutil
import subprocess

import pytest
from support.jobs import RANKWATCH

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, time, torch, torch.distributed as dist, rankwatch

dist.init_process_group("gloo")
try:
    for step in range(10**6):
        dist.all_reduce(torch.ones(4))
        if (dist.get_rank(), step) == (3, 20):
            os.kill(os.getpid(), signal.SIGKILL)
except rankwatch.Fault as fault:
    os.write(1, f"{dist.get_rank()} {fault.kind} {fault.culprits}\\n".encode())
"""


@pytest.fixture
def hosts():
    names = [f"rankwatch-{os.getpid()}-{index}" for index in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("making network namespaces needs iproute2 and root")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add wire type veth peer wire netns {names[1]}")
        for index, name in enumerate(names):
            ip(f"-n {name} address add 10.99.0.{index + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_each_host_hears_prints_and_keeps_a_copy(hosts, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launchers = []
    for index, host in enumerate(hosts):
        enter = ["ip", "netns", "exec", host, "unshare", "--uts"]
        enter += ["sh", "-c", f'hostname node{index} && exec "$@"', "-"]
        line = f"run --report-dir=reports{index} --ports=29700-29701 --nnodes=2 --nproc-per-node=2"
        line += f" --node-rank={index} --master-addr=10.99.0.1 train.py"
        env = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*enter, *RANKWATCH, *line.split()]
        launchers.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
    try:
        outputs = [launcher.communicate(timeout=180) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()

    heard = sorted(line for stdout, _ in outputs for line in stdout.splitlines())
    assert heard == [f"{rank} died [3]" for rank in range(3)]
    assert [stderr.count("rankwatch: died: rank 3") for _, stderr in outputs] == [1, 1]
    first, second = (json.loads(file.read_text()) for file in tmp_path.glob("reports*/*.json"))
    assert first == second
    assert first["culprit_hosts"] == ["node1"]
