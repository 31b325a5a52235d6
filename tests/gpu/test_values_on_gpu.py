"""What only a GPU shows of how values come back: CUDA graphs, cuDNN and FSDP2's streams."""

import pytest
import torch
from support.slots import Slots, forked, on_ranks
from support.training import Net, fingerprint, spread
from torch import nn

pytestmark = pytest.mark.gpu


def ends_alike(build, kills):
    """`build` gives a State's values and a step. The first run makes no commits."""
    found = []
    for its_kills in (None, (), kills):
        values, step = build()
        slots = Slots(values)
        for number in range(6):
            if its_kills is not None:
                slots.commit(values)
                slots.writer.finish()
            if number in (its_kills or ()):
                values, step = build()
                old, slots = slots, Slots(values)
                old.restore(values)
            step(number)
        found.append(fingerprint(values["model"]))
    return len(set(found)) == 1


def captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for number in range(3):
            step(number)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(0)
    # The graph does not keep the step's tensors alive.
    return lambda _, step=step: graph.replay()


@pytest.mark.parametrize("kind", ["lstm", "graph", "lstm in a graph"])
@forked
def test_cudnn_dropout_and_a_captured_step_resume_bit_for_bit(kind):
    def build():
        torch.manual_seed(0)
        data = torch.randn(8, 4, 32, device="cuda")
        model = nn.LSTM(32, 32, 2, dropout=0.5) if "lstm" in kind else nn.Linear(32, 32)
        rate = torch.tensor(0.01, device="cuda")
        optimizer = torch.optim.AdamW(model.cuda().parameters(), rate, fused=True, capturable=True)

        def step(_):
            optimizer.zero_grad()
            model(nn.functional.dropout(data))[0].square().mean().backward()
            optimizer.step()
            rate.mul_(0.9)

        return {"model": model, "optimizer": optimizer}, captured(step) if "graph" in kind else step

    assert ends_alike(build, kills=(0, 2, 3))


def test_pending_gradients_resume_bit_for_bit_on_nccl():
    def build(how):
        torch.manual_seed(0)
        options = {"gradient_as_bucket_view": True} if how == "ddp" else {}
        model = spread(Net().cuda(), how, "cuda", **options)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        torch.manual_seed(torch.distributed.get_rank())

        def step(number):
            if number % 3 == 0:
                optimizer.zero_grad(set_to_none=how == "fsdp")
            if how == "fsdp":
                model.set_requires_gradient_sync(number % 3 == 2)
            else:
                model.require_backward_grad_sync = number % 3 == 2
            model(torch.randn(4, 8, device="cuda")).square().mean().backward()
            if number % 3 == 2:
                optimizer.step()

        return {"model": model, "optimizer": optimizer}, step

    def main(_):
        assert ends_alike(lambda: build("ddp"), kills=(1, 3, 5))
        assert ends_alike(lambda: build("fsdp"), kills=(1, 3, 5))

    on_ranks(2, main, backend="nccl")
