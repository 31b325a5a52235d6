"""Logs a job's progress, lost time and faults to Weights & Biases. For --on-event.

    export WANDB_PROJECT=my-project
    rankwatch run --on-event 'python examples/monitoring/weights_and_biases.py run-7-health' ...

The argument is the id of a run that is only for this, since the script is writing to its own.
"""

import fcntl
import json
import sys

import wandb


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("give the id of a Weights & Biases run as the one argument")
    run_id, event = sys.argv[1], json.load(sys.stdin)
    if event["event"] not in ("progress", "resume", "save", "fault", "end"):
        return
    row = {f"seconds/{cause}": seconds for cause, seconds in event.get("seconds", {}).items()}
    row |= {"time": event["time"], "fault": int(event["event"] == "fault")}
    if event["commit"] is not None:
        row["commit"] = event["commit"]

    # A run takes one writer at a time, and the command for the next event may begin meanwhile.
    with open(f".wandb-{run_id}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
        with wandb.init(id=run_id, name=run_id, resume="allow", settings=settings) as run:
            run.log(row)
            if event["event"] == "fault":
                level = "ERROR" if event.get("outcome") == "ended" else "WARN"
                title = f"{event['kind']} in job {event['job']}: {event.get('outcome')}"
                run.alert(title=title, text=event["summary"], level=level)
            elif event["event"] == "end" and event["reason"] == "failed":
                text = f"Its status is {event['status']}."
                run.alert(title=f"Job {event['job']} has failed", text=text, level="ERROR")


if __name__ == "__main__":
    main()
