"""`rankwatch report`, run as a user runs it, and its page as Chromium shows it."""

import contextlib
import html
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "rankwatch", "report"]
SAMPLE = Path(__file__).parent / "samples" / "incident-format-1.json"
MINIMAL = {
    "format": 1,
    "job": "7f3a",
    "attempt": 0,
    "time": 1798185600.25,
    "world_size": 3,
    "policy": "raise",
    "kind": "died",
    "culprits": [1],
    "culprit_hosts": ["node-4"],
    "summary": "rank 1 was killed",
    "cohorts": [
        {
            "ranks": [0, 2],
            "doing": "waiting in all_reduce #41",
            "stack": [{"file": "train.py", "line": 88, "function": "main"}],
        }
    ],
}
MARKUP = "\"'></title></pre><img src=x><script>document.title='ran'</script>\x1b[2J\u202e"


def report(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(
        [*COMMAND, *arguments], encoding="utf-8", timeout=60, check=False, **options
    )


def screen(*arguments):
    result = report(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(*arguments):
    result = report(*arguments)
    assert result.returncode != 0
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def save(path, incident):
    path.write_text(json.dumps(incident))
    return path


def sample():
    return json.loads(SAMPLE.read_text())


def large():
    """10,000 ranks in 2,500 groups, each on a line of its own, and rank 9001 is late."""

    def cohort(ranks, group, late):
        members = f"ranks {group * 4}-{group * 4 + 3}"
        calls = [
            {
                "call": f"all_reduce #{number} of group {group} ({members})",
                "signature": "all_reduce(4096 x bfloat16, sum)",
                "state": "running" if number == 41 else "done",
            }
            for number in range(36, 41 if late else 42)
        ]
        doing = "running Python" if late else f"waiting in {calls[-1]['call']}"
        own = {"file": "model.py", "line": group, "function": "forward", "source": "x = f(x)"}
        library = {"file": "/site-packages/torch/nn/module.py", "line": 9, "function": "call"}
        return {"ranks": ranks, "doing": doing, "stack": [own] + [library] * 8, "calls": calls}

    groups = [[rank for rank in range(n * 4, n * 4 + 4) if rank != 9001] for n in range(2500)]
    cohorts = [cohort(ranks, group, False) for group, ranks in enumerate(groups)]
    return {
        **MINIMAL,
        "kind": "timeout",
        "summary": "ranks 9000, 9002, 9003 waited 10m in all_reduce #41 for rank 9001",
        "world_size": 10_000,
        "culprits": [9001],
        "cohorts": [*cohorts, cohort([9001], 2250, True)],
    }


def marked_up():
    """The sample with markup, an escape and a very long word after each of its texts."""

    def spoil(value, key=None):
        if isinstance(value, dict):
            return {key: spoil(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [spoil(item) for item in value]
        if isinstance(value, str) and key not in ("origin", "state"):
            return value + MARKUP + "w" * 200
        return value

    return spoil(sample())


def test_the_format_1_sample_opens_whole(tmp_path):
    page = tmp_path / "page.html"
    assert screen(SAMPLE, "--html", page).startswith("cuda_error: rank 5 lost its CUDA context")
    shown = html.unescape(page.read_text())
    incident = sample()
    texts = [incident[key] for key in ("job", "kind", "policy", "summary", "origin", "error")]
    texts += incident["details"] + incident["culprit_hosts"]
    for cohort in incident["cohorts"]:
        texts += [cohort["doing"], *(call["call"] for call in cohort["calls"])]
        for frame in sum(cohort["loaders"], cohort["stack"]):
            place = f"{Path(frame['file']).name}:{frame['line']}"
            texts += [place, frame["function"], frame["source"] or ""]
    assert [text for text in texts if text not in shown] == []


def test_the_promised_fields_are_enough(tmp_path):
    text = screen(save(tmp_path / "a.json", MINIMAL), "--html", tmp_path / "page.html")
    assert "rank 1 on node-4" in text
    assert "train.py:88 in main" in text


def test_ten_thousand_ranks_fit_one_screen_and_a_small_page(tmp_path):
    save(tmp_path / "a.json", large())
    lines = report("a.json", "--html", "page.html", cwd=tmp_path).stdout.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert next(line for line in lines if line.startswith("rank")).startswith("rank 9001 (culprit)")
    assert any(line.startswith("Left out: 9,9") for line in lines)
    assert (tmp_path / "page.html").stat().st_size < 200_000


def test_job_text_cannot_steer_the_terminal(tmp_path):
    text = screen(save(tmp_path / "\x1b[2J.json", marked_up()))
    assert text.replace("\n", "").isprintable()


def test_source_lines_come_only_from_the_incident(tmp_path):
    (tmp_path / "train.py").write_text("private\n" * 100)
    save(tmp_path / "a.json", MINIMAL)
    text = report("a.json", "--html", "page.html", cwd=tmp_path).stdout
    assert "private" not in text + (tmp_path / "page.html").read_text()


def test_a_folder_means_its_newest_incident(tmp_path):
    save(tmp_path / ".draft.json", {**MINIMAL, "time": 9})
    save(tmp_path / "notes.txt", {**MINIMAL, "time": 9})
    assert "no incident in" in refusal(tmp_path)
    save(tmp_path / "a.json", {**MINIMAL, "time": 2, "summary": "the later one"})
    save(tmp_path / "b.json", {**MINIMAL, "time": 1})
    os.mkfifo(tmp_path / "pipe.json")
    text = screen(tmp_path)
    assert text.startswith("died: the later one")
    assert "Skipped 1 file" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(SAMPLE.read_bytes()[:900], "is cut off", id="cut-off"),
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b'{"learning_rate": 0.1}', "is not a rankwatch incident", id="foreign"),
        pytest.param(b"\x80\x04\x95\x00", "is not a rankwatch incident", id="binary"),
        pytest.param(b'{"format": 2}', "upgrade rankwatch", id="newer"),
    ],
)
def test_a_bad_file_gets_a_clear_message(tmp_path, content, message):
    path, page = tmp_path / "a.json", tmp_path / "page.html"
    path.write_bytes(content)
    text = refusal(path, "--html", page)
    assert message in text
    assert str(path) in text
    assert not page.exists()


def test_what_has_no_end_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in refusal(tmp_path / "pipe")
    assert "a device" in refusal("/dev/zero")
    with open(tmp_path / "huge.json", "wb") as sparse:
        sparse.truncate(1 << 32)
    assert "too large" in refusal(tmp_path / "huge.json")


def test_the_page_never_replaces_the_incident(tmp_path):
    path = save(tmp_path / "a.json", MINIMAL)
    (tmp_path / "link.html").symlink_to(path)
    assert "would overwrite" in refusal(path, "--html", path)
    assert "would overwrite" in refusal(tmp_path, "--html", tmp_path / "link.html")
    assert json.loads(path.read_text()) == MINIMAL


def test_the_page_can_go_to_standard_output():
    page = screen(SAMPLE, "--html", "/dev/stdout").strip()
    assert page.startswith("<!DOCTYPE html>")
    assert page.endswith("</html>")


def test_a_closed_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = report(SAMPLE, stdout=pipe)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_is_declined(tmp_path, no_color, coloured):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    with open(theirs, "wb") as terminal:
        report(save(tmp_path / "a.json", MINIMAL), stdout=terminal, env=environment)
    text = b""
    # Linux ends a terminal's output with an error.
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            text += chunk
    assert b"rank 1 was killed" in text
    assert (b"\x1b[" in text) == coloured


# The page allows no script, so a frame around it does the measuring.
PROBE = """<!DOCTYPE html>
<iframe src="page.html" width="1280" height="900" style="color-scheme: light"></iframe>
<iframe src="page.html" width="390" height="900" style="color-scheme: dark"></iframe>
<script>
onload = () => {
  const views = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const all = (selector) => [...page.querySelectorAll(selector)];
    const box = (selector) => page.querySelector(selector).getBoundingClientRect();
    const script = page.createElement("script");
    script.textContent = "document.title = 'ran'";
    page.head.append(script);
    script.remove();
    return {
      title: page.title,
      text: page.body.innerText,
      active: all("script, img, link, iframe, object, a, form, [src], [href]").length,
      tops: ["#verdict", "#calls", "#cohorts"].map((selector) => box(selector).top),
      marked: all("td.mark").map((cell) => cell.innerText),
      mark_right: box("th.mark").right,
      open: all("details[open]").length,
      width: page.documentElement.clientWidth,
      full_width: page.documentElement.scrollWidth,
      height: page.documentElement.scrollHeight,
      background: page.defaultView.getComputedStyle(page.body).backgroundColor,
    };
  });
  document.body.innerHTML = "<output></output>";
  document.querySelector("output").textContent = JSON.stringify(views);
};
</script>
"""


def in_chromium(folder, incident):
    """What Chromium makes of the incident's page: wide and light, then narrow and dark."""
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("there is no `chromium` on PATH to show the page in")
    screen(save(folder / "a.json", incident), "--html", folder / "page.html")
    (folder / "probe.html").write_text(PROBE)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        f"--user-data-dir={folder / 'profile'}",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it.
    command = [chromium, *flags, "--dump-dom", (folder / "probe.html").as_uri()]
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=120, check=False
    )
    found = re.search(r"<output>(\[.*\])</output>", result.stdout, re.DOTALL)
    assert found, result.stderr
    return json.loads(html.unescape(found[1]))


@pytest.mark.slow
@pytest.mark.parametrize("make", [sample, large, marked_up])
def test_the_page_in_chromium(tmp_path, make):
    wide, narrow = in_chromium(tmp_path, make())
    assert wide["background"] != narrow["background"]
    assert wide["height"] < 6000
    for view in (wide, narrow):
        assert view["title"].endswith("rankwatch")
        assert (view["active"], view["open"]) == (0, 0)
        assert view["tops"] == sorted(view["tops"])
        assert view["full_width"] <= view["width"]
        assert view["mark_right"] <= view["width"]
        assert "no call" in view["marked"][0]
        assert "all_reduce #41" in view["marked"][1]
        assert "torch/nn" not in view["text"]
        assert ("<script>" in view["text"]) == (make is marked_up)
