"""The command line: what it accepts, and what it says to bad input."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import rankwatch
from rankwatch import _native
from support.jobs import RANKWATCH


@pytest.fixture
def command(tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(__name__, sys.argv[1:])")

    def command(*arguments, program=RANKWATCH, **env):
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 300}
        return subprocess.run([*program, *arguments], env=os.environ | env, **options)

    return command


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("exec --policy loud show.py", "choose raise, teardown, kill or observe"),
        ("run --timeout=soon show.py", "write 500ms, 30s, 10m, 2h"),
        ("run --nnodes 1 --timeout 10:30 show.py", "write 10m30s or 10h30m"),
        ("exec --grace 1h30 show.py", "has no unit"),
        ("run --timeout 0 show.py", "write never"),
        ("exec --ports 9-1 show.py", "write a range"),
        ("exec --grace", "a value is required"),
        ("exec --polcy=kill show.py", "unknown option --polcy=kill"),
        ("run --polcy=kill show.py", "unrecognized arguments: --polcy=kill"),
        ("exec missing.py", "cannot open the script missing.py"),
        ("run --nproc-per-node 2 missing.py", "cannot open the script missing.py"),
        ("exec --restarts -1 show.py", "write a whole number"),
        ("run --state-dir show.py/state show.py", "cannot write to the state folder"),
        ("exec --on-incident=' show.py", "a quote is not closed"),
        ("exec --", "no command is given"),
        ("exec -- ./missing", "cannot start ./missing"),
        ("run --no-python missing", "there is no such program"),
        ("exec", "no script is given"),
        ("run", "no script is given"),
        ("drill fire", "there is no drill 'fire'"),
        ("train.py", "unrecognized subcommand"),
    ],
)
def test_bad_input_gets_a_clear_message(command, tmp_path, arguments, words):
    result = command(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "rankwatch-reports").exists()


def test_a_bad_variable_is_named(command):
    result = command("exec", "show.py", RANKWATCH_GRACE="a while")
    assert result.returncode == 2
    assert "RANKWATCH_GRACE" in result.stderr


def test_an_empty_variable_is_unset(command):
    assert command("exec", "show.py", RANKWATCH_GRACE="", RANKWATCH_SHARE_GPU="").returncode == 0


@pytest.mark.parametrize(("subcommand", "status"), [("run", 2), ("drill", 2), ("exec", 0)])
def test_a_missing_torch_gets_a_clear_message(command, tmp_path, subcommand, status):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    program = [tmp_path / "bare/bin/python", Path(rankwatch.__file__).with_name("__main__.py")]
    (tmp_path / "only").mkdir()
    (tmp_path / "only/rankwatch").symlink_to(program[1].parent)
    program[1] = tmp_path / "only/rankwatch/__main__.py"
    result = command(subcommand, "show.py", program=program)
    assert result.returncode == status
    assert "install PyTorch 2.8" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [
        ("exec --warn_after 1m -u show.py --grace 1 -u", ["--grace", "1", "-u"]),
        ("exec -m show a", ["a"]),
        ("exec --local_rank=0 --grace=1 show.py a", ["--local_rank=0", "a"]),
        ("--local-rank=0 exec show.py", ["--local-rank=0"]),
        ("exec -u --local-rank 0 --grace 1h30m -m --timeout=01:30:00 show", ["--local-rank", "0"]),
        (
            "run --standalone --grace 1s --nnodes 1 --restarts 0 -m show --policy x",
            ["--policy", "x"],
        ),
    ],
)
def test_the_script_gets_its_own_arguments(command, arguments, seen):
    result = command(*arguments.split())
    assert (result.returncode, result.stdout) == (0, f"__main__ {seen}\n")


def split(*words):
    """The grace that `run` has found, and what it leaves for torchrun."""
    _, variables, rest = _native.main(list(words), sys.executable, ".")
    return dict(variables).get("RANKWATCH_GRACE"), rest


def test_our_options_are_found_after_each_of_torchruns():
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        for name in set(action.option_strings) - {"-h", "--help"}:
            theirs = [name] if action.nargs == 0 else [name, "--grace=2 s"]
            script = ["a.py", "--grace", "3"]
            assert split("run", *theirs, "--grace", "1", *script) == ("1", theirs + script)
            assert split("run", *theirs, *script) == (None, theirs + script)


@pytest.mark.parametrize(
    ("line", "grace"),
    [
        ("--grace 1 run a.py", "1"),
        ("run --nproc 2 --stand -t3 --grace 1 a.py", "1"),
        ("run --new=x --newer --grace 1 a.py", "1"),
        ("run --new a.py --grace 1", None),
        ("run -- a.py --grace 1", None),
    ],
)
def test_short_and_unknown_options_of_torchrun_cost_the_script_no_argument(line, grace):
    rest = (line.replace("--grace 1", "") if grace else line).replace("run", "")
    assert split(*line.split()) == (grace, rest.split())


@pytest.mark.parametrize(
    "launch",
    [
        "exec",
        "exec -- env",
        pytest.param(
            "run --standalone --local-addr=127.0.0.1 --nproc-per-node 2", marks=pytest.mark.slow
        ),
    ],
)
def test_a_misspelt_variable_is_pointed_out_once(command, launch):
    program = [sys.executable] if "--" in launch.split() else []
    wrong = {"RANKWATCH_RESTART": "3", "rankwatch_grace": "1", "RANKWATCH_TOKN": "hush"}
    right = {"RANKWATCH_TOKEN": "hush", "RANKWATCH_SERVICE_HOST": "a", "RANKWATCH_PORT": "tcp://a"}
    result = command(*launch.split(), *program, "show.py", **wrong, **right)
    nearest = [line.split()[-1] for line in result.stderr.splitlines() if "rankwatch:" in line]
    assert nearest == ["RANKWATCH_RESTARTS", "RANKWATCH_TOKEN", "RANKWATCH_GRACE"]
    assert (result.returncode, "hush" in result.stderr) == (0, False)


def test_a_tilde_is_the_home_folder(command, tmp_path):
    show = ["--", "printenv", "RANKWATCH_STATE_DIR", "RANKWATCH_REPORT_DIR"]
    home = tmp_path / "home"
    result = command("exec", "--state-dir=~/run", *show, HOME=str(home), RANKWATCH_REPORT_DIR="~")
    assert result.stdout.splitlines() == [f"{home}/run", str(home)]
    result = command("exec", "--report-dir=~nobody-here", *show, RANKWATCH_STATE_DIR="a/~")
    assert result.stdout.splitlines() == [f"{tmp_path}/a/~", f"{tmp_path}/~nobody-here"]


def test_options_for_saves_need_a_state_folder(command):
    options = ["--save-every", "5 minutes", "--keep-saves=2", "--resume-anyway"]
    assert command("exec", *options, "show.py").stderr.count("there is no --state-dir, so") == 3


def test_a_status_is_passed_on_and_reported_where_asked(command, tmp_path):
    (tmp_path / "fail.py").write_text("import os, sys; os.chdir('/'); sys.exit(7)")
    assert command("exec", "fail.py", RANKWATCH_REPORT_DIR="a b/é").returncode == 7
    (report,) = (tmp_path / "a b/é").glob("*.json")
    assert json.loads(report.read_text())["summary"] == "rank 0 exited with status 7"
    assert "exited with status 7" in command("report", "a b/é").stdout


def test_a_state_that_nothing_watches_keeps_its_values_with_one_warning(command):
    script = "import rankwatch, sys; it = rankwatch.State(self=1); it.self += 1; it.commit(); "
    script += "it.commit(); print(it.self, 'torch' in sys.modules)"
    result = command("-c", script, program=[sys.executable])
    assert (result.stdout, result.stderr.count("nothing watches")) == ("2 False\n", 1)


def test_a_state_folder_with_no_state_gives_a_warning(command):
    result = command("exec", "--state-dir=state", "show.py")
    assert (result.returncode, result.stderr.count("nothing is saved")) == (0, 1)


def test_bash_completes_options(command):
    script = command("completions", "bash").stdout
    script += "COMP_WORDS=(rankwatch run --rest); COMP_CWORD=2; _rankwatch rankwatch --rest run\n"
    result = command("-c", script + 'echo "${COMPREPLY[@]}"', program=["bash"])
    assert result.stdout == "--restarts\n"


@pytest.mark.parametrize(
    "call",
    [
        "notify(3)",
        "on_fault(None)",
        "phase('x', 'soon').__enter__()",
        "State(commit=1)",
        "State(_a=1)",
    ],
)
def test_bad_arguments_to_the_api_are_refused(command, call):
    result = command("-c", f"import rankwatch; rankwatch.{call}", program=[sys.executable])
    assert result.stderr.splitlines()[-1].startswith(("TypeError: ", "ValueError: "))


@pytest.mark.slow
def test_the_demos_drill_recovers(command, tmp_path):
    result = command("drill", "recovery", CUDA_VISIBLE_DEVICES="", RANKWATCH_STATE_DIR="real")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("resumes at step") == 3
    assert "step 100, loss" in result.stdout
    assert not (tmp_path / "real").exists()


KINDS = "exception declared died left unresponsive unreachable comm_error mismatch deadlock timeout"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.split())
def test_each_drill_gives_its_kind_of_fault(command, tmp_path, kind):
    result = command("drill", kind, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    (report,) = (tmp_path / "rankwatch-reports").glob("*.json")
    assert json.loads(report.read_text())["kind"] == kind
    assert result.stdout.count("caught Fault") >= 2
