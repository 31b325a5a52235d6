"""One rank of the doctor's trial. Rank 0 writes down each fact as soon as it knows it."""

import json
import os
import signal
from pathlib import Path

import rankwatch

FOLDER = Path(__file__).parent
RANK = int(os.environ["RANK"])


def note(**facts: object) -> None:
    if RANK == 0:
        with open(FOLDER / "facts", "a") as file:
            print(json.dumps(facts), file=file)


def note_error(error: Exception) -> None:
    note(error=f"{type(error).__name__}: {error}".splitlines()[0])


def freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def main() -> None:
    import torch
    import torch.distributed as dist

    from rankwatch import _native
    from rankwatch._torch import attach, world

    has_nccl, gpus = dist.is_nccl_available(), torch.cuda.device_count()
    parts = [torch.__version__]
    if has_nccl:
        nccl_version = ".".join(map(str, torch.cuda.nccl.version()))
        parts += [f"CUDA {torch.version.cuda}", f"NCCL {nccl_version}"]
    note(torch=", ".join([*parts, f"GPUs: {gpus}"]), has_nccl=has_nccl, gpus=gpus)

    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    hooked = set(attach.watchable_classes())
    gloo, nccl = (
        bool(hooked & {*classes()}) for classes in (attach.gloo_classes, attach.nccl_classes)
    )
    watched = torch.tensor([bool(world.current and world.current.watched)])
    dist.all_reduce(watched, dist.ReduceOp.MIN)
    note(gloo=gloo, nccl=nccl, watched=watched.item())
    if not watched:
        return

    if gpus and nccl:
        alone = dist.new_group([0], backend="nccl")
        try:
            if RANK == 0:
                dist.all_reduce(data := torch.ones(4).cuda(), group=alone)
                data.cpu()
                note(gpu=torch.cuda.get_device_name(), blind=_native.is_blind())
        except Exception as error:
            note_error(error)

    try:
        dist.barrier()
        if RANK == 1:
            freeze()
        dist.barrier()
    except rankwatch.Fault as fault:
        note(fault=[fault.kind, fault.culprits])


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        note_error(error)
        raise
