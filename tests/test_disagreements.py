from support.disagreements import Disagreements


class TestOnGloo(Disagreements):
    def test_a_cycle_that_another_thread_could_break_is_a_timeout(self, run):
        job = run(
            """
            init()
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
            with handler():
                dist.recv(ones(), 1 - rank)
            """,
            "--warn-after=1s",
            "--timeout=3s",
            ranks=2,
        )
        job.assert_fault("timeout", [0, 1], heard_by=[0, 1])
        assert len(job.said("in a cycle")) == 1
