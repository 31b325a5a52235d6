"""What the scripts for all frameworks share. It knows nothing of rankwatch.

`RECIPE` is a JSON object of options. Its `mishaps` are `[where, step, rank, what]`, and each
happens once in the life of the folder `MISHAPS`.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

options = json.loads(os.environ["RECIPE"])
folder = Path(os.environ["KIT_FOLDER"])
on_gpu = os.environ["KIT_BACKEND"] == "nccl"
EPOCHS, BATCH, ACCUMULATE = 3, 2, 2
#: On two ranks an epoch has five batches, and so three steps, the last of them short.
SAMPLES = options.get("samples", 20)


def rank():
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def note(event, **details):
    with open(folder / "notes", "a") as notes:
        notes.write(json.dumps({"event": event, "rank": rank(), **details}) + "\n")


def make_model():
    transformers.set_seed(0)
    if options.get("tiny"):
        shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 1000}
        config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel._from_config(config, attn_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    # Training all of it would take most of the tests' time.
    model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    return model.train()


def make_data(count=SAMPLES):
    tokens = torch.randint(1000, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row} for row in tokens]


class Stream(torch.utils.data.IterableDataset):
    """Has no length, and another order in each epoch."""

    def __iter__(self):
        data = make_data()
        return (data[index] for index in torch.randperm(SAMPLES))


def collate(samples):
    """Draws from the global generator, as masking for a language model does."""
    tokens = torch.stack([sample["input_ids"] for sample in samples])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


def fingerprint(model):
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy())
    return digest.hexdigest()


def reach(where, step):
    """`step` counts the optimizer's steps that are done."""
    note(where, step=step)
    for number, (*place, what) in enumerate(options.get("mishaps", [])):
        mark = Path(os.environ["MISHAPS"], f"mishap-{number}")
        if place == [where, step, rank()] and not mark.exists():
            mark.touch()
            if what.startswith("late "):
                _let_others_block(where, step)
            _suffer(what.removeprefix("late "))


def _let_others_block(where, step):
    lines = [json.dumps({"event": where, "rank": rank, "step": step}) for rank in range(2)]
    while not all(line in (folder / "notes").read_text() for line in lines):
        time.sleep(0.01)
    time.sleep(2)


#: A preempted job stops at the first commit by which all ranks have heard.
_UNTIL_ALL_HEAR = 1.0


def _suffer(what):
    match what:
        case "raise":
            raise ValueError("a bad batch")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "preempt":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_UNTIL_ALL_HEAR)
        case "preempt group":
            # From outside, since a loader's worker obeys its own rank.
            subprocess.run(f"kill -s TERM -- -{os.getpgrp()}", shell=True, start_new_session=True)
            time.sleep(_UNTIL_ALL_HEAR)
        case "poison":
            torch.ones(1, device="cuda")[torch.tensor([7], device="cuda")] = 0
        case seconds:
            time.sleep(float(seconds))


@contextlib.contextmanager
def outcome():
    try:
        yield
    except dist.DistBackendError as error:
        details = {name: getattr(error, name, None) for name in ("kind", "culprits", "tainted")}
        note("fault", report=str(getattr(error, "report", "")), **details)
        note("handled")
        raise
