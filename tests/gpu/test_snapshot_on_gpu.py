"""A commit's copy overlaps later work on the GPU, and still holds the values of the call."""

import os
import random
import struct

import pytest
import torch
from rankwatch._state.disk import restore
from rankwatch._state.memory import from_memory, layout, staging
from support.slots import Slots, assert_same, on_ranks
from support.training import fingerprint, make, train

pytestmark = pytest.mark.gpu

A_SECOND = 2 * 10**9


def odd_tensors():
    base = torch.arange(24.0, device="cuda").view(4, 6)
    image = base.view(1, 2, 3, 4).to(memory_format=torch.channels_last)
    waves = torch.complex(base, base)
    odd = [waves.conj(), waves[0, 1].conj().imag, base.half().view(-1)[1:], base[0].expand(2, 6)]
    return [*odd, base.T, base[1:, ::2], base[:0], base > 3, base.bfloat16(), image, base.cpu()]


@pytest.mark.parametrize("has_room", [True, False])
def test_the_host_does_not_wait_and_the_seal_lands_last(has_room, capfd):
    def main(_):
        if not has_room:
            staging._SPARE = 1 << 50
        values = {"big": torch.zeros(1 << 26, device="cuda"), "odd": odd_tensors(), "rows": []}
        values["trained"] = torch.ones(9, device="cuda", requires_grad=True)
        slots = Slots()
        # Loading a kernel, or pinning memory, waits for the whole GPU.
        torch.cuda._sleep(1)
        values["big"].add_(0)
        for _ in range(3):
            slots.commit(values)
        slots.writer.finish()

        torch.cuda._sleep(A_SECOND)
        values["big"].add_(1)
        slots.commit(values)
        values["big"].add_(1)
        assert slots.seal == 0
        while not slots.seal:
            pass
        from_memory.load(slots.contents, found := dict.fromkeys(values), lambda *_: None)
        assert_same(found, values | {"big": values["big"] - 1})

        for count in range(5):
            values["rows"].append(torch.full((1 << 20,), count, device="cuda"))
            slots.commit(values)
        assert_same(slots.restore(dict.fromkeys(values)), values)

    on_ranks(1, main)
    assert ("no room for a second copy" in capfd.readouterr().err) != has_room


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_training_resumes_from_memory_and_from_disk(how, tmp_path):
    def main(_):
        values, slots = make(how, "cuda"), Slots()
        for _ in range(3):
            slots.commit(train(values, 1))
        expected = fingerprint(train(values, 2)["model"])
        assert fingerprint(train(slots.restore(make(how, "cuda")), 2)["model"]) == expected
        slots.save(tmp_path)
        restore.restore(tmp_path, values := make(how, "cuda"), 0, 1)
        assert fingerprint(train(values, 2)["model"]) == expected

    on_ranks(1, main, "nccl")


def test_a_digest_follows_each_bit_of_a_tensor_and_not_its_address():
    def main(_):
        size, chance = (1 << 20) + 13, random.Random(0)
        data = torch.randint(256, [size], dtype=torch.uint8, device="cuda")
        rooms = [torch.full([size + 16], n, dtype=torch.uint8, device="cuda") for n in range(8)]
        values = {"copies": [room[n : n + size].copy_(data) for n, room in enumerate(rooms)]}
        slots = Slots()

        def digests():
            slots.commit(values).writer.finish()
            return struct.unpack("8Q", os.pread(slots.latest, 64, layout.DIGESTS_AT))

        (clean,) = {*digests(), *digests()}
        for index in [0, 7, size - 1, *(chance.randrange(size) for _ in range(200))]:
            copy, bit = chance.randrange(8), 1 << chance.randrange(8)
            values["copies"][copy][index] ^= bit
            assert [one != clean for one in digests()] == [n == copy for n in range(8)]
            values["copies"][copy][index] ^= bit
        assert_same(slots.commit(values).restore({"copies": None}), values)

    on_ranks(1, main)
