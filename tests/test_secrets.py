"""Passwords and tokens stay out of all that rankwatch writes, prints and pages."""

import json
import subprocess
import sys

from support.jobs import RANKWATCH, eventually

PAGER = """sh -c 'env > paged; cat "$0" >> paged; echo refused $HF_TOKEN >&2; exit 1'"""


def test_no_secret_is_in_a_file_a_page_a_status_or_a_line(start, tmp_path):
    job = start(
        """
        import os, time, rankwatch
        from rankwatch._util.warn import say

        os.environ["DB_PASSWORD"] = "hush-set-later"
        launch, later = os.environ["HF_TOKEN"], os.environ.pop("DB_PASSWORD")
        say(f"TOKENIZERS_PARALLELISM is false for {launch} and {later}")
        with rankwatch.phase(f"fetch {later}"):
            open("ready", "w").close()
            while not os.path.exists("asked"):
                time.sleep(0.01)

        def fetch(*_, **__):
            url = "https://me:hush-in-url@host.invalid/x?token=hush-in-query"
            first = f"false {url} {os.environ['RANKWATCH_TOKEN']} ".ljust(330, ".") + launch * 9
            raise ValueError(f"{first}\\n".ljust(7993, ".") + later * 9)

        fetch("hush-set-later", api_key="hush-in-source")
        """,
        f"--on-incident={PAGER}",
        arguments=["--hf-token", "hush-in-argv"],
        env={
            "HF_TOKEN": "hush-at-launch",
            "RANKWATCH_TOKEN": "hush-of-the-mesh",
            "TOKENIZERS_PARALLELISM": "false",
            "TORCHELASTIC_ERROR_FILE": str(tmp_path / "error.json"),
        },
        prelude="",
        ranks=1,
    )
    eventually((job.folder / "ready").exists, "the phase")

    def ask(*words):
        result = subprocess.run([*RANKWATCH, *words], capture_output=True, text=True, timeout=60)
        return result.stdout + result.stderr

    (listed,) = [line for line in ask("status", "none").splitlines() if str(job.script) in line]
    status = ask("status", listed.split()[0], "--json")
    (job.folder / "asked").touch()
    job.finish()
    paged = (job.folder / "paged").read_text().replace("HF_TOKEN=hush-at-launch", "")
    error_file = (tmp_path / "error.json").read_text()
    for text in [listed, status, *job.said(), json.dumps(job.incident), paged, error_file]:
        assert "hus" not in text.replace(str(tmp_path), "")
    assert listed.endswith("--hf-token ***")
    assert json.loads(status)["cohorts"][0]["phase"] == "fetch ***"
    assert "RANKWATCH_TOKEN" not in paged.partition('{"format"')[0]
    assert job.said("TOKENIZERS_PARALLELISM is false for *** and ***")
    assert job.said("refused ***")
    for text in [job.incident["error"], error_file, *job.said("exception: ")]:
        assert "false https://me:***@host.invalid/x?token=*** *** ..." in text
    assert job.cohort(0)["stack"][0]["source"] == 'fetch("***", api_key="***")'


def test_a_refused_option_is_quoted_without_its_secret():
    command = "curl https://me:hush-in-url@host.invalid | cat"
    line = [*RANKWATCH, "exec", f"--on-incident={command}", sys.argv[0]]
    said = subprocess.run(line, capture_output=True, text=True, timeout=60).stderr
    assert "https://me:***@host.invalid" in said
