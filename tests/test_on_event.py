"""`--on-event`, and its recipes."""

import http.server
import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.histories import events_of
from support.jobs import eventually
from support.manual import ROOT

RECIPES = ROOT / "examples" / "monitoring"
SAMPLE = Path(__file__).parent / "samples" / "history-format-1.jsonl"

#: The part of Weights & Biases's client that the recipe uses.
WANDB = """
import contextlib, json, types

def Settings(**settings): return settings

def note(call, **arguments):
    with open("calls", "a") as calls:
        print(json.dumps({"call": call, **arguments}), file=calls)

@contextlib.contextmanager
def init(*, id, name, resume, settings):
    note("init", id=id, resume=resume)
    yield types.SimpleNamespace(
        log=lambda data: note("log", **data),
        alert=lambda title, text, level: note("alert", title=title, level=level),
    )
    note("finish")
"""


@pytest.fixture
def chat():
    """A webhook on this host, and the texts that it has got."""
    texts = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", texts
        server.shutdown()


def test_the_command_gets_each_line_of_the_history_and_a_changed_outcome(start):
    job = start(
        """
        init()
        with handler():
            rank and rankwatch.notify("bad batch")
            dist.barrier()
        while not list(folder.glob("paged")): time.sleep(0.01)
        sys.exit(4)
        """,
        "--on-event=sh -c 'cat >> events'",
        """--on-incident=sh -c 'cp "$0" draft && mv draft paged'""",
        ranks=2,
    ).finish()
    reports = job.folder / "rankwatch-reports"
    heard = (job.folder / "events").read_text().splitlines()
    assert sorted(heard) == sorted((reports / "history.jsonl").read_text().splitlines())
    assert json.loads((job.folder / "paged").read_text())["outcome"] == "continuing"
    outcomes = [
        (event["event"], event["outcome"]) for event in events_of(reports) if "outcome" in event
    ]
    assert outcomes == [("fault", "continuing"), ("outcome", "ended")]


def test_a_command_that_hangs_or_fails_holds_nothing_up(start):
    job = start("pass", "--on-event=sh -c 'cat >> events; exec sleep 600'", prelude="", ranks=1)
    eventually(lambda: job.statuses == [0], "the job to end")
    eventually(lambda: '"end"' in (job.folder / "events").read_text(), "the last event")
    assert not (job.folder / "rankwatch-reports").exists()

    job = start("pass", "--on-event=sh -c 'echo no route >&2; exit 3'", prelude="", ranks=1)
    assert (job.finish().statuses, len(job.said("no route"))) == ([0], 1)


def test_the_chat_recipe_says_what_follows_from_each_fault(run, chat):
    url, texts = chat
    option = f"--on-event={shlex.join([sys.executable, str(RECIPES / 'chat.py')])}"
    environment = {"CHAT_WEBHOOK_URL": url, "no_proxy": "127.0.0.1"}
    body = "raise ValueError('<!channel>')"
    run(body, option, "--restarts=1", prelude="", ranks=1, env=environment)
    for wanted in ("It restarts.", "It does NOT restart.", "ended (failed, status 1)"):
        assert sum(wanted in text for text in texts) == 1
    assert len(texts) == 3 and "&lt;!channel&gt;" in "".join(texts) and "<" not in "".join(texts)


def test_the_recipe_for_weights_and_biases_logs_progress_and_alerts(tmp_path):
    (tmp_path / "wandb.py").write_text(WANDB)
    command = [sys.executable, RECIPES / "weights_and_biases.py", "health"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    for line in SAMPLE.read_bytes().splitlines():
        subprocess.run(command, input=line, cwd=tmp_path, env=environment, check=True)
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    rows = [call for call in calls if call["call"] == "log"]
    (alert,) = [call for call in calls if call["call"] == "alert"]
    assert calls[0] == {"call": "init", "id": "health", "resume": "allow"}
    assert (rows[-1]["commit"], sum(row["fault"] for row in rows)) == (12, 1)
    assert rows[-1]["seconds/goodput"] > 0
    assert alert["title"].startswith("unresponsive") and alert["title"].endswith("restarting")
