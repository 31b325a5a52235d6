"""One fault gives one exception, in the right thread, and the process still works afterwards."""

import pytest
from support.soak import soak


@pytest.mark.core
def test_ddp_gets_fault_in_backward_then_trains_again_in_a_new_group(run):
    job = run(
        """
        def train(steps):
            torch.manual_seed(0)
            model = DDP(torch.nn.Linear(4, 4))
            for step in range(steps):
                if (rank, step) == (1, 5):
                    time.sleep(0.5)
                    raise ValueError("a bad batch")
                model(ones() * rank).sum().backward()
            return model.module.weight.grad.sum().item()

        @rankwatch.on_fault
        def page(fault):
            on_main = threading.current_thread() is threading.main_thread()
            note("callback", kind=fault.kind, main=on_main)

        init()
        for _ in range(2):
            old = dist.group.WORLD
            with handler():
                try:
                    train(10)
                except ValueError as error:
                    rankwatch.notify(error)
                    raise
            dist.destroy_process_group()
            init()
            try:
                old.allreduce([ones()])
            except rankwatch.Fault:
                note("refused")
        note("gradient", value=train(3))
        dist.destroy_process_group()
        """,
        launcher="run",
    )
    assert job.statuses == [0]
    assert [(incident["kind"], incident["culprits"]) for incident in job.incidents] == [
        ("declared", [1])
    ] * 2
    assert (job.noted("fault"), job.noted("error")) == ([0, 0, 2, 2], [1, 1])
    assert (
        job.noted("refused") == job.noted("callback") == job.noted("handled") == [0, 0, 1, 1, 2, 2]
    )
    assert {(note["kind"], note["main"]) for note in job.notes("callback")} == {("declared", False)}
    assert [note["value"] for note in job.notes("gradient")] == [48, 48, 48]


@pytest.mark.slow
def test_a_new_group_forms_while_rank_0_serves_the_store(run):
    job = run(
        """
        init()
        with handler():
            if rank == 1:
                rankwatch.notify("again")
            dist.barrier()
        time.sleep(1 if rank == 0 else 0)
        dist.destroy_process_group()
        init()
        """
    )
    job.assert_fault("declared", [1])
    assert job.statuses == [0, 0, 0]


def test_a_new_group_does_not_wait_for_a_dead_rank(run):
    job = run(
        """
        init()
        if rank == 1:
            die()
        with handler():
            dist.barrier()
        dist.destroy_process_group()
        try:
            init()
        except rankwatch.Fault as fault:
            note("refused", kind=fault.kind)
        """,
        "--grace=never",
    )
    job.assert_fault("died", [1])
    assert job.noted("refused") == [0, 2]


@pytest.mark.core
@pytest.mark.parametrize(
    "wait",
    [
        "dist.recv(ones(), 1) if rank else dist.send(ones(), 1)",
        "dist.recv(ones()) if rank else dist.monitored_barrier()",
        "dist.all_reduce(ones(), async_op=True).get_future().wait() if rank else dist.new_group()",
        "dist.all_reduce(ones(), async_op=True); (time.sleep if rank else never)(600)",
    ],
)
def test_every_way_of_waiting_ends_in_fault(run, wait):
    job = run(
        f"""
        never = threading.Event().wait
        init()
        let_others_block()
        if rank == 1:
            die()
        with handler():
            {wait}
        """
    )
    job.assert_fault("died", [1])


def test_a_rank_with_nothing_in_flight_hears_at_its_next_collective(run):
    job = run(
        """
        import pickle

        heard = threading.Event()
        rankwatch.on_fault(lambda fault: heard.set())
        init()
        let_others_block()
        if rank == 1:
            die()
        heard.wait()
        time.sleep(0.3)
        torch.save(ones(), folder / "clean")
        with handler():
            dist.all_reduce(ones())
        for call in (dist.barrier, dist.new_group, lambda: dist.isend(ones(), 1)):
            try:
                call()
            except torch.distributed.DistBackendError as fault:
                copy = pickle.loads(pickle.dumps(fault))
                note("again", kind=copy.kind, culprits=copy.culprits, tainted=copy.tainted)
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert (job.folder / "clean").exists()
    assert not job.notes("fault")[0]["tainted"]
    assert [(note["kind"], note["culprits"], note["tainted"]) for note in job.notes("again")] == [
        ("died", [1], False)
    ] * 3


@pytest.mark.parametrize("wait", ["work.wait()", "[time.sleep(0.01) for _ in range(60000)]"])
@pytest.mark.slow
def test_a_training_loop_on_another_thread_gets_the_fault(run, wait):
    job = run(
        f"""
        def train():
            let_others_block()
            if rank == 1:
                raise ValueError("in a thread")
            with handler():
                work = dist.all_reduce(ones(), async_op=True)
                {wait}  # waiting

        init()
        thread = threading.Thread(target=lambda: (dist.barrier(), train()))
        thread.start()
        thread.join()
        note("joined")
        """
    )
    job.assert_fault("exception", [1])
    assert job.noted("joined") == [0, 1, 2]
    assert job.own_line(0) == job.line("# waiting")
    assert job.statuses == [1, 1, 1]


def test_a_thread_under_a_profiler_or_a_tracer_gets_fault_and_others_run_on(run):
    job = run(
        """
        import cProfile

        def tracer(*_):
            return tracer

        def train(wait):
            sys.settrace(tracer)
            with handler():
                work = dist.all_reduce(ones(), async_op=True)
                note("arrived")
                wait(work)

        init()
        if rank == 1:
            wait_for("arrived", [0, 2, 3])
            die()
        profile = cProfile.Profile()
        profile.enable()
        if rank == 0:
            train(lambda work: work.wait())
        else:
            # The second thread's exception stays pending until this one lets it go on.
            heard, free = threading.Event(), threading.Event()
            rankwatch.on_fault(lambda fault: heard.set())
            wait = (lambda work: work.wait()) if rank == 2 else (lambda work: free.wait())
            thread = threading.Thread(target=train, args=[wait])
            thread.start()
            heard.wait()
            free.set()
            thread.join()
        note("ended")
        """,
        ranks=4,
    )
    job.assert_fault("died", [1])
    assert job.noted("ended") == [0, 2, 3]


def test_a_fault_that_a_finalizer_swallows_is_raised_again(run):
    job = run(
        """
        class Slow:
            def __del__(self):
                note("arrived")
                time.sleep(600)

        init()
        if rank == 1:
            wait_for("arrived", [0])
            die()
        with handler():
            dist.all_reduce(ones(), async_op=True)
            Slow()
            time.sleep(600)
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert "Exception ignored" not in job.stderr


def test_the_handler_of_a_ranks_own_error_is_not_interrupted(run):
    job = run(
        """
        init()
        if rank == 1:
            wait_for("arrived", [0])
            die()
        with handler():
            dist.all_reduce(ones(), async_op=True)
            try:
                raise KeyError
            except KeyError:
                note("arrived")
                wait_for("failing", [1])
                time.sleep(1)
                note("own handler done")
            time.sleep(600)
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert job.noted("own handler done") == [0]


@pytest.mark.core
def test_a_tainted_rank_does_not_overwrite_a_good_checkpoint(run):
    job = run(
        """
        import safetensors.torch
        import torch.distributed.checkpoint as dcp
        from torch import save

        init()
        x = ones()
        writers = {
            "torch": lambda: save({"weights": [x]}, folder / "good.pt"),
            "safetensors": lambda: safetensors.torch.save_file({"x": x}, folder / "good.st"),
            "dcp": lambda: dcp.save({"x": x}, checkpoint_id=folder / "good", no_dist=True),
        }
        files = lambda: [*folder.glob("good/*"), *folder.glob("good.*")]
        contents = lambda: {file: file.read_bytes() for file in files()}
        if rank == 0:
            [write() for write in writers.values()]
        let_others_block()
        if rank == 1:
            die()
        before = contents()
        try:
            try:
                dist.all_reduce(x.mul_(2))
            finally:
                for name, write in writers.items():
                    try:
                        write()
                    except RuntimeError as error:
                        note("refused", name=name, text=str(error))
                torch.save({"step": 3}, folder / "no tensors.pt")
                note("kept", same=contents() == before, files=len(before))
        except rankwatch.Fault as fault:
            fault.allow_saving()
            writers["torch"]()
            note("allowed", changed=contents() != before)
        """,
        ranks=2,
    )
    assert [note["name"] for note in job.notes("refused")] == ["torch", "safetensors", "dcp"]
    assert all("allow_saving()" in note["text"] for note in job.notes("refused"))
    assert [(note["same"], note["files"]) for note in job.notes("kept")] == [(True, 4)]
    assert job.notes("allowed")[0]["changed"]
    assert (job.folder / "no tensors.pt").exists()


def test_a_slow_or_broken_callback_does_not_hold_up_the_exception(run):
    job = run(
        """
        rankwatch.on_fault(lambda fault: 1 / 0)

        @rankwatch.on_fault
        def slow(fault):
            wait_for("fault", [0])
            time.sleep(1)
            note("callback")

        init()
        if rank == 1:
            raise ValueError
        with handler():
            dist.barrier()
        """,
        ranks=2,
    )
    job.assert_fault("exception", [1])
    assert job.noted("callback") == [0, 1]
    assert "ZeroDivisionError" in job.stderr


@pytest.mark.slow
def test_a_replaced_excepthook_hides_nothing(run):
    job = run(
        """
        init()
        sys.excepthook = lambda *details: note("own hook")
        if rank == 1:
            threading.Thread(target=wait_for, args=("handled", [0])).start()
            raise ValueError("still seen")
        with handler():
            dist.barrier()
        """,
        ranks=2,
    )
    job.assert_fault("exception", [1])
    assert job.noted("own hook") == [1]


@pytest.mark.slow
def test_a_lost_report_does_not_lose_the_exception(run):
    body = "init()\nrank == 1 and die()\nwith handler(): dist.barrier()"
    job = run(body, "--report-dir=train.py/reports", ranks=2)
    assert [(note["rank"], note["kind"]) for note in job.notes("fault")] == [(0, "died")]
    assert len(job.said("cannot write to the report folder")) == 1
    assert len(job.said("cannot write the report")) == len(job.said("died: rank 1")) == 1


@pytest.mark.slow
def test_faults_at_random_moments_give_one_exception_each(run):
    soak(run, turns=60)


@pytest.mark.slow
def test_a_script_that_takes_over_every_signal_still_gets_fault(run):
    job = run(
        """
        for number in range(signal.SIGRTMIN, signal.SIGRTMAX):
            signal.signal(number, lambda *_: None)
        init()
        let_others_block()
        if rank == 1:
            die()
        with handler():
            dist.all_reduce(ones(), async_op=True)
            while True:
                pass
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])


@pytest.mark.core
def test_a_call_from_a_callback_on_gloos_thread_leaves_the_fault_to_the_script(run):
    # PowerSGD's hook makes its calls in this way.
    job = run(
        """
        def follow_up(_):
            dist.all_reduce(ones(), async_op=True)
            note("on the script" if threading.get_native_id() == os.getpid() else "on Gloo")

        init()
        if rank == 1:
            wait_for("chained", [0])
            dist.all_reduce(ones())
            wait_for("computing", [0])
            die()
        chain = dist.all_reduce(ones(), async_op=True).get_future().then(follow_up)
        note("chained")
        chain.wait()
        with handler():
            note("computing")
            for _ in range(1000):
                time.sleep(0.01)
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert job.noted("on Gloo") == job.noted("fault") == [0]
