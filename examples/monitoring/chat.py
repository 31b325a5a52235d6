"""Tells a chat what has happened to a job, and what follows. For --on-event.

    export CHAT_WEBHOOK_URL=https://hooks.slack.com/services/...
    rankwatch run --on-event 'python examples/monitoring/chat.py' ...

It posts {"text": ...}, the form of Slack's incoming webhooks.
"""

import html
import json
import os
import sys
import urllib.request
from typing import Any

OUTCOMES = {
    "restarting": "It restarts.",
    "continuing": "The script decides what comes next.",
    "ended": "It does NOT restart.",
}


def message(event: dict[str, Any]) -> str | None:
    hosts = ", ".join(event.get("hosts", []))
    outcome = OUTCOMES.get(event.get("outcome", ""), "")
    match event["event"]:
        case "fault":
            place = f" on {hosts}" if hosts else ""
            return f"{event['kind']}{place}: {event['summary']}\n{outcome}\n{event['report']}"
        case "straggler":
            return f"straggler: {event['summary']}"
        case "resume" if event["commit"]:
            return f"training goes on from commit {event['commit']}"
        case "regroup":
            return f"goes on without {hosts}" if hosts else "goes on with other hosts"
        case "end":
            return f"ended ({event['reason']}, status {event['status']})"
    return None


def main() -> None:
    url = os.environ.get("CHAT_WEBHOOK_URL") or sys.exit("set CHAT_WEBHOOK_URL")
    event = json.load(sys.stdin)
    if (text := message(event)) is None:
        return
    # An exception's text must not become a link or a mention.
    text = html.escape(f"Job {event['job']}: {text}", quote=False)
    body, headers = json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
    try:
        urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=10).close()
    except (OSError, ValueError) as error:
        # The keeper shows the first line in a warning, and the URL is a secret.
        sys.exit(f"the webhook has failed: {error}".replace(url, "CHAT_WEBHOOK_URL"))


if __name__ == "__main__":
    main()
