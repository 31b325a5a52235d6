"""A healthy job is untouched."""

import subprocess

import pytest


@pytest.mark.core
def test_jobs_that_look_wrong_raise_nothing_and_give_stock_results(run):
    body = "import healthy\nhealthy.main()"
    watched = run(body, "--unresponsive=1500ms")
    watched.assert_healthy()
    stock = run(body, launcher="python")
    assert watched.results == stock.results
    assert len(watched.results) == 18 * 3


@pytest.mark.slow
def test_a_script_destroys_its_group_and_makes_another(run):
    body = """
        for turn in range(5):
            time.sleep(0.2 * (rank == turn % 3))
            init()
            dist.destroy_process_group()
    """
    run(body, launcher="run").assert_healthy()


def test_a_rank_that_is_not_needed_may_finish_early(run):
    job = run(
        """
        init()
        pair = dist.new_group([1, 2])
        dist.barrier()
        if rank == 0:
            sys.exit(0)
        time.sleep(2 * rank - 2)
        dist.all_reduce(ones(), group=pair)
        """,
        launcher="run",
    )
    job.assert_healthy()


@pytest.mark.core
@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group(); del model"])
def test_the_end_waits_for_gloo_to_drop_the_last_tensor(run, ending):
    # Gloo's thread needs the GIL for that. It aborts the process if Python has begun to shut down,
    # and never gets it from a DDP that holds the group's last reference and joins the thread.
    job = run(
        f"""
        class SlowToDrop:
            def __del__(self):
                note("dropping")
                until = time.thread_time() + 0.1
                while time.thread_time() < until:
                    pass
                is_main = threading.get_native_id() == os.getpid()
                note("dropped by the script" if is_main else "dropped by Gloo")

        import torch._dynamo  # Later, default arguments in it would keep the group for good.
        init()
        model = DDP(torch.nn.Linear(2, 2))
        if rank == 0:
            tensor = ones()
            tensor.load = SlowToDrop()
            dist.all_reduce(tensor, async_op=True)
            del tensor
            note("let go")
            wait_for("dropping", [0])
        else:
            wait_for("let go", [0])
            dist.all_reduce(ones())
        {ending}
        """,
        ranks=2,
    )
    job.assert_healthy()
    assert job.noted("dropped by Gloo")


def test_the_script_sees_what_it_sees_under_python(start, tmp_path):
    body = """
        import os, signal, sys

        print(__name__, __spec__, os.path.basename(__file__), sys.argv[1:], input())
        print(sys.path[1:], sys.path[0] == os.path.dirname(__file__), sys.flags)
        print(sorted(set(os.environ) - {"LC_CTYPE"}), os.environ["PYTHONPATH"])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGINT))
        print(sys.modules["sitecustomize"].MARK, "torch" in sys.modules, flush=True)
        os.system("ls /proc/self/fd")
    """
    (tmp_path / "sitecustomize.py").write_text("MARK = 'the user has one too'")
    outputs = []
    for launcher in ("exec", "python"):
        more = {"arguments": ["--policy", "-m", "a b"], "env": {"PYTHONPATH": str(tmp_path)}}
        job = start(body, ranks=1, launcher=launcher, prelude="", stdin=subprocess.PIPE, **more)
        job.processes[0].communicate(b"typed\n")
        job.finish().assert_healthy()
        outputs.append(job.stdout)
    assert outputs[0] == outputs[1]
    assert "typed" in outputs[0]


def test_calls_do_nothing_where_nothing_watches(run):
    job = run(
        """
        import sys, rankwatch

        rankwatch.on_fault(print)
        with rankwatch.phase("evaluate", timeout="2h"):
            rankwatch.notify("nobody hears")
        print("torch" in sys.modules)
        """,
        ranks=1,
        launcher="python",
        prelude="",
    )
    assert (job.statuses, job.stdout) == ([0], "False\n")
    assert len(job.said()) == len(job.said("nothing watches this process")) == 1


@pytest.mark.slow
def test_ranks_whose_keepers_cannot_meet_warn_and_still_time_out(run):
    job = run(
        """
        init()
        with handler():
            time.sleep(8 if rank == 1 else 0)
            dist.all_reduce(ones())
        """,
        "--timeout=6s",
        ranks=2,
        prefix=["sh", "-c", 'RANKWATCH_TOKEN=$RANK exec "$@"', "-"],
    )
    assert job.said("rank 0 has no link to rank 1")
    assert [note["kind"] for note in job.notes("fault") if note["rank"] == 0] == ["timeout"]


@pytest.mark.slow
@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_fsdp2_and_compiled_code_give_stock_results(run, debug):
    body = """
        import torch.distributed._functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        @torch.compile(backend="aot_eager", fullgraph=True)
        def reduced(x):
            dist.all_reduce(x := x * 2)
            return functional.all_reduce(x, "max", dist.group.WORLD) + 1

        init()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
        fully_shard(model, mesh=init_device_mesh(device, (size,)))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            model(reduced(ones() * rank) + rank).square().sum().backward()
            optimizer.step()
        note("result", name="weights", value=model[0].weight.to_local().tolist())
        dist.destroy_process_group()
    """
    env = {"TORCH_DISTRIBUTED_DEBUG": debug}
    watched = run(body, ranks=2, env=env)
    watched.assert_healthy()
    assert watched.results == run(body, ranks=2, env=env, launcher="python").results != []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("torch.version.hip = '7.0'", "ROCm is not supported"),
        ("rankwatch._native.attach = lambda *_: (False, False, [])", "collectives are not watched"),
    ],
)
def test_a_torch_that_cannot_be_watched_gives_a_warning(run, change, words):
    job = run(f"{change}\ninit()", ranks=1)
    assert (job.statuses, len(job.said()), len(job.said(words))) == ([0], 1, 1)


def test_a_surprise_in_torch_gives_a_warning_and_a_stock_job(run):
    job = run(
        """
        dist.ProcessGroup._device_types = property(lambda _: [torch.device("meta")])
        init()
        """,
        ranks=2,
    )
    assert job.statuses == [0, 0]
    assert len(job.said()) == len(job.said("this torch is not as expected")) == 1
