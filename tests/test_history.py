"""The history that jobs write, and `rankwatch history`."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from support.browser import in_chromium
from support.elastic_jobs import ElasticJob, serve_a_store
from support.histories import events_of, history, summary_of
from support.hosts import Hosts, need
from support.jobs import RANKWATCH, eventually
from test_hung_files import hanging

SAMPLE = Path(__file__).parent / "samples" / "history-format-1.jsonl"
COUNTING = "from counting import *\n"
WAITS = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
MARKUP = '"><script>document.title = "ran"</script>\x1b[2J'
SCRAPE = """
import http.client
server = http.client.HTTPConnection("127.0.0.1", 9400)
server.request("GET", "/metrics")
print(server.getresponse().read().decode())
"""


def output_of(*command):
    return subprocess.check_output(command, text=True, timeout=60)


def line(event, started, commit=None, job="a", rank=0, **more):
    """Keywords that name a cause are the job's seconds so far."""
    causes = ["goodput", "start", "detection", "restart", "redone", "uncommitted"]
    seconds = {cause: more.pop(cause) for cause in causes if cause in more}
    common = {"job": job, "started": started, "rank": rank, "commit": commit, "seconds": seconds}
    return {"format": 1, "event": event, "time": started + sum(seconds.values()), **common, **more}


def write(folder, lines):
    (folder / "history.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))
    return folder


def fault(started, commit, host, **more):
    facts = {"kind": "died", "summary": "killed", "hosts": [host], "outcome": "restarting"}
    return line("fault", started, commit, **facts | {"report": f"/r/{commit}.json"} | more)


@pytest.mark.slow
def test_a_run_is_followed_through_a_restart_a_preemption_and_a_requeue(start, tmp_path):
    body = """
    def before_step(step):
        if (attempt, step, rank) == (0, 3, 1):
            time.sleep(1)
            note("stopping")
            os.kill(os.getpid(), signal.SIGSTOP)
        if step == 6 and rank == 0 and attempt:
            os.kill(os.getpid(), signal.SIGTERM)
    count(12, before_step, pause=0.1)
    """
    state = tmp_path / "state"
    options = [f"--state-dir={state}", "--restarts=1", "--unresponsive=2s"]
    prelude = COUNTING + "import signal\n"
    began = time.time()
    first = start(body, *options, ranks=2, prelude=prelude).finish()
    assert first.statuses == [143, 143]
    with open(state / "history.jsonl", "a") as file:
        file.write('{"format": 1, "event": "prog')
    between = time.time()
    second = start(body, *options, ranks=2, prelude=prelude).finish()
    assert (second.statuses, second.said("warning")) == ([0, 0], [])
    took = time.time() - began

    events = [event for event in events_of(state) if event["event"] not in ("progress", "hosts")]
    names = " ".join(event["event"] for event in events if event["event"] != "outcome")
    # On short notice, a preempted job also saves the commit that it has.
    expected = "start resume fault restart resume preempt save end start resume save end"
    assert names.replace("save save", "save") == expected
    saves = [event["saved_commit"] for event in events if event["event"] == "save"]
    resumes = [event["commit"] for event in events if event["event"] == "resume"]
    assert (resumes, saves[-1]) == ([0, 3, saves[-2]], 12)

    summary = summary_of(state)
    (found,), lost = summary["faults"], summary["badput"]
    assert (found["kind"], found["culprits"], found["commit"]) == ("unresponsive", [1], 3)
    assert json.loads(Path(found["report"]).read_text()) == first.incident
    assert (found["outcome"], summary["hosts"]) == ("restarting", {os.uname().nodename: 1})
    assert [job["end"] for job in summary["jobs"]] == ["preempted", "finished"]
    assert (summary["commit"], summary["skipped_lines"]) == (12, 1)
    assert summary["goodput"] + sum(lost.values()) == pytest.approx(summary["elapsed"], abs=0.01)
    # The sums are kept apart from the lines' dates, and agree with them.
    span = events[-1]["time"] - events[0]["time"]
    assert summary["elapsed"] == pytest.approx(span, rel=0.01) and span < took
    assert summary["goodput"] >= 0.7 and lost["detection"] >= 2 and min(lost.values()) > 0
    assert lost["start"] > second.notes("pid")[0]["at"] - summary["jobs"][1]["started"]
    assert lost["between_jobs"] >= summary["jobs"][1]["started"] - between


def test_without_a_state_folder_a_fault_begins_the_history(run, tmp_path):
    option = f"--report-dir={tmp_path / 'reports'}"
    run("pass", option, prelude="", ranks=1)
    assert not (tmp_path / "reports").exists()
    secret = {"HF_TOKEN": "hf_abcdefghijklmnopqrstuvwx"}
    run("import os; assert 0, os.environ['HF_TOKEN']", option, prelude="", ranks=1, env=secret)
    run("pass", option, prelude="", ranks=1)
    summary = summary_of(tmp_path / "reports")
    assert [job["end"] for job in summary["jobs"]] == ["failed", "finished"]
    assert [(found["kind"], found["outcome"]) for found in summary["faults"]] == [
        ("exception", "ended")
    ]
    assert "hf_abc" not in (tmp_path / "reports/history.jsonl").read_text()


def test_the_lowest_survivor_writes_once_rank_0_is_gone(start, tmp_path):
    job = start("count(10**6, pause=0.05)", "--grace=1s", prelude=COUNTING)
    eventually(lambda: len(job.notes("step")) > 30, "some steps")
    os.kill(job.pid("keeper", 0), signal.SIGKILL)
    reports = job.finish().folder / "rankwatch-reports"
    events, summary = events_of(reports), summary_of(reports)
    assert {event["rank"] for event in events} == {1}
    assert [found["culprits"] for found in summary["faults"]] == [[0]]
    assert [job["end"] for job in summary["jobs"]] == ["failed"]
    assert summary["commit"] >= 9 and summary["goodput"] > 0.4 and summary["badput"]["start"] > 0


@pytest.mark.slow
def test_the_history_and_the_metrics_go_on_when_a_spare_replaces_rank_0s_host(tmp_path):
    need("nft")
    options = ["--unreachable=2s", "--restarts=1", "--state-dir=state", "--nnodes=2"]
    options += ["--rdzv-endpoint=node0", "--metrics=127.0.0.1:9400"]
    options += ["--on-event=sh -c 'cat >> events'"]
    with contextlib.closing(Hosts(tmp_path)) as network:
        network.build(4)
        serve_a_store(network, "node0")
        with contextlib.closing(ElasticJob(tmp_path / "job", network, *options)) as job:
            job.add("node1", "node2")
            lost, survivor = job.trains(0)
            job.add("node3")
            job.says("has its imports done")
            status = json.loads(output_of(*network.on(survivor), *RANKWATCH, "status", "--json"))
            network.power_off(lost)
            first, _ = job.trains(1)
            metrics = output_of(*network.on(first), sys.executable, "-c", SCRAPE)
            job.stop()
    assert {host for cohort in status["cohorts"] for host in cohort["hosts"]} == {lost, survivor}
    assert 0 <= status["copy_lag"] <= status["commit"]
    assert "\nrankwatch_restarts_left 0\n" in metrics

    events, summary = events_of(job.folder / "state"), summary_of(job.folder / "state")
    (regroup,) = [event for event in events if event["event"] == "regroup"]
    assert (regroup["rank"], regroup["reason"], regroup["hosts"]) == (1, "lost", [lost])
    assert '"event":"regroup"' in (job.folder / "events").read_text()
    assert [job["end"] for job in summary["jobs"]] == ["regrouped", "finished"]
    assert [found["outcome"] for found in summary["faults"]] == ["restarting"]
    assert [(one["left"], one["joined"]) for one in summary["host_changes"]] == [
        ([lost], ["node3"])
    ]
    assert (summary["hosts"], summary["commit"]) == ({lost: 1}, job.notes("done")[0]["step"])
    assert summary["elapsed"] == pytest.approx(events[-1]["time"] - events[0]["time"], rel=0.01)


def test_a_full_disk_costs_one_warning_and_no_event(start, tmp_path):
    (state := tmp_path / "state").mkdir()
    (state / "history.jsonl").symlink_to("/dev/full")
    job = start(WAITS, f"--state-dir={state}", prelude="", ranks=2)
    eventually(lambda: job.said(os.strerror(errno.ENOSPC)), "the warning")
    (state / "history.jsonl").unlink()
    (job.folder / "go").touch()
    assert (job.finish().statuses, len(job.said("cannot write the history"))) == ([0, 0], 1)
    events = [event["event"] for event in events_of(state)]
    assert (events[0], events[-1]) == ("start", "end")


def test_a_file_that_hangs_holds_up_neither_the_job_nor_its_events(run, tmp_path):
    (state := tmp_path / "state").mkdir()
    (state / "history.jsonl").touch()
    options = [f"--state-dir={state}", "--restarts=1", "--on-event=sh -c 'cat >> events'"]
    with hanging(state / "history.jsonl"):
        job = run("import os; os._exit(3)", *options, prelude="", ranks=1)
    assert job.statuses == [3]
    assert (job.folder / "events").read_text().count('"event":"fault"') == 2


def test_work_since_the_save_is_redone_when_a_job_vanishes(tmp_path):
    lines = [
        line("start", 1000, state_dir="/s"),
        line("resume", 1000, 0, start=10),
        line("save", 1000, 60, start=10, goodput=60, saved_commit=50),
        line("progress", 1000, 100, start=10, goodput=140, uncommitted=3),
        line("start", 2000, job="b", state_dir="/s"),
        line("resume", 2000, 50, job="b", start=20),
        line("end", 2000, 150, job="b", start=20, goodput=100, reason="finished"),
    ]
    summary = summary_of(write(tmp_path, lines))
    assert (summary["elapsed"], summary["goodput"]) == (1120, 150)
    lost = {cause: seconds for cause, seconds in summary["badput"].items() if seconds}
    assert lost == {"start": 30, "redone": 93, "between_jobs": 847}
    assert [job["end"] for job in summary["jobs"]] == [None, "finished"]


def test_a_change_of_hosts_is_a_restart_and_other_jobs_are_no_loss(tmp_path):
    lines = [
        line("hosts", 0, 1, start=10, hosts=["n0", "n1"]),
        fault(0, 50, "n0", rank=1, start=10, goodput=50, detection=10),
        line("regroup", 0, 50, rank=1, start=10, goodput=50, detection=10, restart=2),
        line("resume", 75, 50, job="b", start=5),
        line("hosts", 75, 51, job="b", start=5, goodput=1, hosts=["n1", "n2"]),
        # The host that was cut off is heard of again.
        line("end", 0, 50, start=10, goodput=50, restart=40, reason="failed"),
        line("end", 75, 70, job="b", start=5, goodput=20, reason="finished"),
        line("resume", 100, 0, job="another"),
    ]
    summary = summary_of(write(tmp_path, lines))
    lost = {cause: seconds for cause, seconds in summary["badput"].items() if seconds}
    assert (summary["goodput"], lost) == (70, {"start": 10, "detection": 10, "restart": 10})
    assert summary["host_changes"] == [{"time": 75, "left": ["n0"], "joined": ["n2"]}]
    assert "n0 left; n2 joined" in history(tmp_path).stdout


def test_the_sample_opens_whole_and_each_torn_line_loses_only_itself(tmp_path):
    whole, lines = summary_of(SAMPLE), SAMPLE.read_bytes().splitlines()
    assert (whole["skipped_lines"], whole["commit"]) == (0, 12)
    assert whole["kinds"] == {"unresponsive": 1}
    for torn, text in enumerate(lines):
        if json.loads(text)["event"] != "end":
            damaged = [*lines[:torn], text[:40] + b"\0\xff", *lines[torn + 1 :]]
            (tmp_path / "history.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(damaged))
            summary = summary_of(tmp_path)
            assert summary["skipped_lines"] == 1
            assert (summary["goodput"], summary["badput"]) == (whole["goodput"], whole["badput"])


def test_bad_input_gets_a_clear_message(tmp_path):
    def refusal(*arguments):
        result = history(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr

    assert "Give the job's --state-dir" in refusal(tmp_path)
    assert "not a plain file" in refusal("/dev/zero")
    assert "no line of" in refusal(write(tmp_path, [{"loss": 1}, line("end", 1e300)]))
    assert "upgrade rankwatch" in refusal(write(tmp_path, [line("start", 0), {"format": 2}]))
    file = write(tmp_path, [line("start", 0)]) / "history.jsonl"
    assert "would overwrite" in refusal(tmp_path, "--html", file)
    assert summary_of(file)["elapsed"] == 0


def long_history(folder):
    """A job of ten weeks, with a fault each day."""
    lines = [line("start", 1.8e9, state_dir=MARKUP)]
    for minute in range(1, 100_000):
        facts = {
            "started": 1.8e9,
            "commit": 9 * minute,
            "goodput": 57 * minute,
            "restart": 3 * minute,
        }
        report = str(folder / f"a #{minute}?.json")
        is_fault = minute % 1440 == 0
        more = {"host": MARKUP, "summary": MARKUP, "report": report}
        lines.append(fault(**facts, **more) if is_fault else line("progress", **facts))
    return write(folder, lines)


MEASURE = """(page) => ({
    title: page.title,
    text: page.body.innerText,
    scripts: page.querySelectorAll("script, img, iframe, [src]").length,
    marks: [...page.querySelectorAll("svg a")].map((mark) => [
        new URL(mark.getAttribute("href"), page.URL).href, mark.getBoundingClientRect().x]),
    line: page.querySelector(".line").getBoundingClientRect().height,
    fits: page.documentElement.scrollWidth <= page.documentElement.clientWidth,
})"""


@pytest.mark.slow
def test_the_page_of_a_long_history_in_chromium(tmp_path):
    (pages := tmp_path / "pages").mkdir()
    result = history(long_history(tmp_path), "--html", pages / "page.html")
    assert "69 faults" in result.stdout and "\x1b" not in result.stdout
    assert (pages / "page.html").stat().st_size < 200_000
    for view in in_chromium(pages, MEASURE):
        assert (view["title"], view["scripts"], view["fits"]) == ("History · rankwatch", 0, True)
        assert "95.0% goodput" in view["text"] and "<script>" in view["text"]
        assert view["line"] > 150
        links, places = zip(*view["marks"], strict=True)
        assert sorted(set(places), reverse=True) == list(places)
        reports = [str(tmp_path / f"a #{day * 1440}?.json") for day in range(69, 0, -1)]
        assert [unquote(urlparse(link).path) for link in links] == reports
