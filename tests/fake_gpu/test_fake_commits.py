"""Commits of GPU tensors."""


def test_a_job_outlives_a_nan_and_two_wants_of_memory(run):
    job = run(
        """
        MIB = 1 << 20
        init()
        state = rankwatch.State(step=0)
        attempt = sum('"resumed"' in line for line in open(folder / "notes"))
        last = state.weight.detach().cpu()[-1].real.item() if state.step else 0
        note("resumed", step=state.step, last=last)
        state.weight = ones(4 * MIB, 0, torch.complex64).requires_grad_()
        torch.cuda.empty_cache()
        gpu.fake_leave_free(ctypes.c_size_t(600 * MIB))

        def train(steps, value=None):
            for _ in range(steps):
                state.step += 1
                numbers = torch.full([4 * MIB], value or state.step, dtype=torch.complex64)
                state.weight.data.copy_(numbers)
                state.commit()

        def held():
            return 600 - torch.cuda.mem_get_info()[0] // MIB

        train(3)
        note("held", size=held())
        if attempt == 0:
            torch.empty(590 * MIB, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
            train(1)
            note("held", size=held())
            train(1, float("nan"))
            train(1)
        if attempt == 1:
            state.commit()
            raise RuntimeError("CUDA error: out of memory")
        """,
        "--restarts=1",
        ranks=1,
    )
    assert job.statuses == [0]
    resumed = [(note["step"], note["last"]) for note in job.notes("resumed")]
    assert resumed == [(0, 0), (4, 4), (7, 7)]
    assert [note["size"] for note in job.notes("held")] == [32, 0, 32, 0]
    assert [incident["kind"] for incident in job.incidents] == ["non_finite", "exception"]
    assert job.said("no longer finite: weight")
