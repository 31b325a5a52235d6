"""Trains GPT-2, and loses at most one step to a fault or a preemption.

    rankwatch run --restarts 3 --state-dir saves --nproc-per-node 8 \\
        examples/train_gpt2.py train.bin --size 124m --batch 16

To see a recovery on any machine, with any text file:

    rankwatch run --restarts 1 --nproc-per-node 2 examples/train_gpt2.py README.md --kill-at 50

With --state-dir, SIGTERM makes all ranks save the same step, and the same command goes on from it.
"""

import argparse
import math
import os
import signal
from pathlib import Path
from typing import NamedTuple

import numpy
import rankwatch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int


#: GPT-2's 50,257 tokens are padded to a multiple of 64, which GPUs multiply faster.
SIZES = {
    "tiny": Size(layers=2, heads=2, width=64, context=64, vocabulary=256),
    "30m": Size(layers=6, heads=6, width=384, context=256, vocabulary=50304),
    "124m": Size(layers=12, heads=12, width=768, context=1024, vocabulary=50304),
    "1.5b": Size(layers=48, heads=25, width=1600, context=1024, vocabulary=50304),
}


class Block(nn.Module):
    def __init__(self, size: Size, dropout: float) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.attention_in = nn.Linear(size.width, 3 * size.width)
        self.attention_out = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.mlp_in = nn.Linear(size.width, 4 * size.width)
        self.mlp_out = nn.Linear(4 * size.width, size.width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        return x + self.dropout(self.mlp_out(hidden))


class GPT2(nn.Module):
    def __init__(self, size: Size, dropout: float = 0.0) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.positions = nn.Parameter(0.01 * torch.randn(size.context, size.width))
        self.blocks = nn.ModuleList(Block(size, dropout) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                residuals = 2 * size.layers if name.endswith("_out") else 1
                nn.init.normal_(layer.weight, std=0.02 / math.sqrt(residuals))
                nn.init.zeros_(layer.bias)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        inputs, targets = rows[:, :-1], rows[:, 1:]
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=rows.is_cuda):
            x = functional.embedding(inputs, self.tokens) + self.positions[: inputs.shape[1]]
            for block in self.blocks:
                x = block(x)
            logits = functional.linear(self.norm(x), self.tokens)
            return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def join_job() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def spread(model: GPT2, parallel: str) -> nn.Module:
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for part in [*model.blocks, model]:
        fully_shard(part)
    return model


def make_optimizer(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    groups = [
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim > 1],
            "weight_decay": 0.1,
        },
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim == 1],
            "weight_decay": 0.0,
        },
    ]
    return torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)


def learn(model: nn.Module, optimizer: torch.optim.Optimizer, rows: Tensor, clip: float) -> Tensor:
    loss = model(rows)
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def draw(tokens: numpy.ndarray, batch: int, size: Size, seed: int, device: torch.device) -> Tensor:
    """The seed and the rank decide the batch, so there is no position to keep."""
    chance = numpy.random.default_rng([seed, dist.get_rank()])
    starts = chance.integers(len(tokens) - size.context, size=(batch, 1))
    rows = tokens[starts + numpy.arange(size.context + 1)].astype(numpy.int64)
    return torch.from_numpy(rows).to(device, non_blocking=True)


@torch.no_grad()
def evaluate(model: nn.Module, batches: list[Tensor]) -> float:
    model.eval()
    loss = torch.stack([model(batch) for batch in batches]).mean()
    model.train()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def export(model: nn.Module, path: Path) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        torch.save(weights, path)
    dist.barrier()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def parse() -> tuple[argparse.Namespace, numpy.ndarray, numpy.ndarray]:
    """The options, the tokens to train on, and those to evaluate on."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("data", type=Path, help="a .bin of 16-bit tokens, or any file as bytes")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8, help="sequences on each rank")
    parser.add_argument("--rate", type=float, default=6e-4)
    parser.add_argument("--clip", type=float, default=1.0, help="the largest gradient norm, or 0")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--evaluate-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--export", type=Path, metavar="FILE", help="for the final weights")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill the last rank, once")
    options = parser.parse_args()

    size, is_tokenized = SIZES[options.size], options.data.suffix == ".bin"
    if is_tokenized and size.vocabulary == 256:
        parser.error(f"--size {options.size} reads only bytes")
    try:
        tokens = numpy.memmap(options.data, numpy.uint16 if is_tokenized else numpy.uint8, "r")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.data}: {error}")
    if (held_out := len(tokens) // 20) <= size.context:
        parser.error(f"{options.data} must hold at least {20 * (size.context + 1)} tokens")
    return options, tokens[:-held_out], tokens[-held_out:]


def main() -> None:
    options, training, held_out = parse()
    size, device = SIZES[options.size], join_job()
    torch.manual_seed(0)
    with device:
        model = spread(GPT2(size, options.dropout), options.parallel)
    torch.manual_seed(1 + dist.get_rank())
    optimizer = make_optimizer(model, options.rate)

    def schedule(step: int) -> float:
        done = step / max(options.steps, 1)
        return min(0.01 + 20 * done, 0.55 + 0.45 * math.cos(math.pi * done))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    tests = [draw(held_out, options.batch, size, seed, device) for seed in range(4)]

    # After a restart, or with a save in --state-dir, this loads all four and the generators.
    state = rankwatch.State(model=model, optimizer=optimizer, scheduler=scheduler, step=0)
    say(f"starting at step {state.step}")
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    is_victim = is_first_attempt and dist.get_rank() == dist.get_world_size() - 1

    while state.step < options.steps:
        if is_victim and state.step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        rows = draw(training, options.batch, size, state.step, device)
        loss = learn(model, optimizer, rows, options.clip)
        scheduler.step()
        state.step += 1
        if state.step % options.evaluate_every == 0:
            with rankwatch.phase("evaluate"):
                tested = evaluate(model, tests)
            say(f"step {state.step}: loss {loss.item():.4f}, held out {tested:.4f}")
        # Last, since a resume goes on from here: an evaluation below it could be lost.
        state.commit()

    if options.export:
        # The others wait while rank 0 writes, for up to this long.
        with rankwatch.phase("export", timeout="1h"):
            export(model, options.export)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
