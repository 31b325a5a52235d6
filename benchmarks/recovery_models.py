"""The jobs of ``recovery.py`` that train GPT-2. Each marks the end of each stage of its start.

Under rankwatch they commit every step. Under a peer they write one checkpoint, and always load
that: the peer pays nothing for keeping its steps, and none that it redoes counts against it.
"""

import os
import sys
import time

keeping, backend, folder, ranks, job = sys.argv[1:]
rank = int(os.environ["RANK"])


def append(file: str, *words: object) -> None:
    with open(f"{folder}/{file}", "a") as log:
        log.write(" ".join(map(str, [time.monotonic(), rank, os.getpid(), *words])) + "\n")


append("stages", "launch")

# ruff: noqa: E402
import runpy
from pathlib import Path
from typing import Any

import rankwatch
import torch
import torch.distributed as dist

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt2.py"))
checkpoint = Path(folder, "checkpoint")
device = torch.device("cpu")
#: A step's sequences on each rank, and their length.
ROWS = (8, 1024) if backend == "nccl" else (1, 32)
#: After this step, the optimizer has its state.
CHECKPOINTED = 1


def end_stage(name: str) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
    append("stages", name)


def connect() -> None:
    global device
    end_stage("imports")
    if backend == "nccl":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() < int(ranks):
            # What --share-gpu does, here so that the peers get it too.
            shared = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "LOCAL_RANK": "0"}
            os.environ.update(shared, NCCL_HOSTID=f"rank-{rank}")
    dist.init_process_group(backend)
    dist.all_reduce(torch.ones(1, device=device))
    end_stage("group")


def train_in_a_loop() -> None:
    connect()
    is_compiled = job == "compiled"
    size = example["SIZES"][("124m" if backend == "nccl" else "tiny") if is_compiled else job]
    torch.manual_seed(0)
    with device:
        model = example["spread"](example["GPT2"](size), "fsdp" if job == "1.5b" else "ddp")
        rows = torch.randint(size.vocabulary, (ROWS[0], ROWS[1] + 1))
    optimizer = example["make_optimizer"](model, 1e-5)
    stepped = torch.compile(model) if is_compiled else model
    end_stage("model")
    state: Any = None
    if keeping == "state":
        state = rankwatch.State(model=model, optimizer=optimizer)
    elif checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=False)
        model.load_state_dict(saved.pop("model"))
        optimizer.load_state_dict(saved.pop("optimizer"))
    end_stage("restore")
    for step in range(1, sys.maxsize):
        loss = example["learn"](stepped, optimizer, rows, clip=0)
        if state is not None:
            state.commit()
        elif step == CHECKPOINTED and rank == 0 and not checkpoint.exists():
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved, checkpoint)
        loss.item()
        append("steps", step, ranks)


def train_with_lora() -> None:
    import peft
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Marks(TrainerCallback):  # type: ignore[misc]
        steps = 0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if not self.steps:
                end_stage("restore")

        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            self.steps += 1
            control.should_save = keeping != "state" and state.global_step == CHECKPOINTED
            if device.type == "cuda":
                torch.cuda.synchronize()
            append("steps", self.steps, ranks)

    connect()
    torch.manual_seed(0)
    with device:
        base = GPT2LMHeadModel(GPT2Config())
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    row = torch.randint(base.config.vocab_size, [ROWS[1]])
    arguments = TrainingArguments(
        str(checkpoint),
        max_steps=10**6,
        per_device_train_batch_size=ROWS[0],
        save_strategy="no",
        use_cpu=backend == "gloo",
        bf16=backend == "nccl",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    callbacks = [Marks(), *([rankwatch.huggingface.Callback()] if keeping == "state" else [])]
    rows = [{"input_ids": row, "labels": row}] * 10**4
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    end_stage("model")
    trainer.train(resume_from_checkpoint=any(checkpoint.glob("checkpoint-*")) or None)


train_with_lora() if job == "lora" else train_in_a_loop()
