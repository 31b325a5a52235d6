"""`--metrics`, and the alert rules and the dashboard that go with it."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from urllib.parse import urlencode

import pytest
from support.hosts import need
from support.jobs import RANKWATCH, eventually, free_port
from support.manual import ROOT

EXAMPLES = ROOT / "examples" / "monitoring"
#: Rank 1 is the slow one.
TRAINING = """
from counting import *
count(10**6, lambda step: time.sleep(0.02 * rank))
"""


def get(port, path):
    """The status and the text, or nothing while nobody listens."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as server:
        try:
            server.request("GET", path)
        except ConnectionRefusedError:
            return 0, ""
        response = server.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    status, text = get(port, "/metrics")
    samples = [line.split() for line in text.splitlines() if status == 200 and line[0] != "#"]
    return {name.removeprefix("rankwatch_"): float(value) for name, value in samples}


def test_the_figures_are_the_whole_jobs_and_need_no_worker(start):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        options = [f"--metrics=127.0.0.1:{port}", "--unresponsive=never", "--warn-after=never"]
        job = start(TRAINING, *options, prelude="", ranks=2)
        eventually(lambda: job.said("cannot serve --metrics"), "a warning of the taken port")

    def waits():
        found = scrape(port)
        return [found.get(f'collective_wait_seconds_total{{rank="{rank}"}}', 0) for rank in (0, 1)]

    eventually(lambda: scrape(port).get("commits_total", 0) > 50, "some commits")
    eventually(lambda: waits()[0] > 1 + waits()[1], "rank 0 to have waited for rank 1")
    for rank in (0, 1):
        os.kill(job.pid("worker", rank), signal.SIGSTOP)
    with socket.create_connection(("127.0.0.1", port)) as idle:
        idle.sendall(b"GET /met")
        found = scrape(port)
    assert found["commits_total"] == pytest.approx(job.noted("step").count(0), abs=2)
    assert found["goodput_seconds_total"] > 0.02 * 50
    assert job.notes("resumed")[0]["at"] < found["last_commit_timestamp_seconds"] < time.time()
    assert (found['faults_total{kind="died"}'], found["world_size"]) == (0, 2)
    assert "last_save_timestamp_seconds" not in found
    assert get(port, "/")[0] == 404
    assert len(job.said()) == 1


@pytest.mark.parametrize("address", ["9400", ":9400", "host:0", "http://host:9400", "::1:9400"])
def test_a_bad_address_is_refused(address):
    command = [*RANKWATCH, "exec", f"--metrics={address}", "train.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "write HOST:PORT" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_prometheus_server_follows_a_job_across_a_restart(start, tmp_path):
    need("prometheus", "promtool")
    port, web = free_port(), free_port()
    options = [f"--metrics=127.0.0.1:{port}", "--restarts=1", "--state-dir=s", "--save-every=2s"]
    job = start(TRAINING, *options, prelude="", ranks=2)
    target = {"job_name": "run", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "scrape_configs": [target],
        "rule_files": [str(EXAMPLES / "alerts.yml")],
    }
    (tmp_path / "config.yml").write_text(json.dumps(config))
    command = ["prometheus", "--config.file=config.yml", "--storage.tsdb.path=data"]
    server = subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{web}"], cwd=tmp_path)

    def query(expression):
        status, text = get(web, "/api/v1/query?" + urlencode({"query": expression}))
        assert status in (0, 200, 503), text
        return json.loads(text)["data"]["result"] if status == 200 else []

    try:
        eventually(lambda: query("rankwatch_last_save_timestamp_seconds"), "a save")
        os.kill(job.pid("worker", 1), signal.SIGKILL)
        eventually(lambda: job.noted("resumed") == [0, 0, 1, 1], "the restart")
        resumed = job.notes("resumed")[-1]["step"]
        eventually(lambda: query(f"rankwatch_commits_total > {resumed}"), "further commits")
        assert query('rankwatch_faults_total{kind="died"} == 1')
        assert query("rankwatch_restarts_total == 1")
        assert query('rankwatch_badput_seconds_total{cause="restart"} > 0')
        for name in ("commits", "goodput_seconds", "badput_seconds", "collective_wait_seconds"):
            assert query(f"max(resets(rankwatch_{name}_total[1h])) == 0")
        eventually(lambda: query('ALERTS{alertname="RankwatchNoRestartLeft"}'), "the alert")
        for panel in json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]:
            expression = panel["targets"][0]["expr"].replace("$job", "run")
            assert query(expression.replace("$__range", "1h").replace("$__rate_interval", "1m"))
    finally:
        server.kill()
        server.wait()
    subprocess.run(
        ["promtool", "check", "metrics"], input=get(port, "/metrics")[1].encode(), check=True
    )


@pytest.mark.slow
def test_each_alert_fires_for_its_trouble_and_none_for_a_healthy_job(tmp_path):
    need("promtool")
    healthy = {
        "world_size": "8x120",
        "last_commit_timestamp_seconds": "0+60x120",
        "last_save_timestamp_seconds": "0+60x120",
        "faults_total": "0x90 1x29",
        "restarts_left": "0x120",
        "badput_seconds_total": "0+1x120",
    }
    troubles = {
        "JobGone": {"world_size": "8x90"},
        "NoProgress": {"last_commit_timestamp_seconds": "0+60x90 5400x29"},
        "SaveIsOld": {"last_save_timestamp_seconds": "0x120"},
        "FaultsRepeat": {"faults_total": "0x90 1 2 3x27"},
        "NoRestartLeft": {"restarts_left": "1x90 0x29"},
        "GoodputIsLow": {"badput_seconds_total": "0+20x120"},
    }
    tests = []
    for alert, trouble in [(None, {}), *troubles.items()]:
        series = [
            {"series": f'rankwatch_{name}{{job="run"}}', "values": values}
            for name, values in (healthy | trouble).items()
        ]
        firing = [{"labels": f'{{alertname="Rankwatch{alert}"}}', "value": 1}] if alert else []
        check = {"expr": 'sum by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "2h"}
        tests.append(
            {
                "interval": "1m",
                "input_series": series,
                "promql_expr_test": [check | {"exp_samples": firing}],
            }
        )
    cases = {"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": tests}
    (tmp_path / "cases.yml").write_text(json.dumps(cases))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yml"], check=True)
