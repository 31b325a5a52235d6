"""A loop that updates a plain variable in the place of the State's value is refused."""

# ruff: noqa: E501

import sys

import pytest
import torch
from rankwatch._state.errors import StateError
from rankwatch._state.values.variables import Variables


class State:
    """The checks of the real one, of which a process has only one."""

    def __init__(self, **values):
        vars(self).update(values, _variables=Variables(sys._getframe(1), values))

    def __setattr__(self, name, value):
        self._variables.assigned(name)
        vars(self)[name] = value

    def commit(self):
        self._variables.check(vars(self))
        sys._getframe(1).f_globals["commits"].append(self)


def execute(folder, lines, in_function):
    lines = lines.split("|")
    if in_function:
        lines = ["def main():", *(f"    {line}" for line in lines), "main()"]
    (file := folder / "train.py").write_text("\n".join(lines))
    commits = []
    scope = {"State": State, "torch": torch, "commits": commits}
    exec(compile(file.read_text(), file, "exec"), scope)
    return len(commits)


LOOP = "for _ in range(3):"
WRONG = {
    f"step = 0|state = State(step=step)|{LOOP} step += 1; state.commit()": "state.step in its",
    f"n = 0|state = State(step=n)|n = state.step|{LOOP} n += 1; state.commit()": "state.step = n`",
    f"step = 0|state = State(step=0)|{LOOP} step += 1; state.commit()": "assigns to step,",
    "epoch = 0|state = State(epoch=epoch)|for epoch in range(3): state.commit()": "to epoch,",
    f"x, y = torch.rand(2)|state = State(batch=(x, y))|{LOOP} x, y = torch.rand(2); state.commit()": (
        "`x, y = state.batch` after State"
    ),
    f"n = 0|state = State(n=n)|{LOOP} n += 1; state.n = n; state.commit()": "`n = state.n` after",
    f"class Run: pass|run = Run()|run.n = 0|state = State(n=run.n)|{LOOP} run.n += 1; state.commit()": (
        "assigns to run.n,"
    ),
}
RIGHT = [
    f"step = 0|state = State(step=step)|{LOOP} state.step += 1; step = state.step; state.commit()",
    f"n = 0|state = State(n=n)|n = state.n|{LOOP} n += 1; state.n = n; state.commit()",
    "e = 0|state = State(e=e)|for e in range(state.e + 1, 3): state.commit(); state.e = e",
    f"total = torch.zeros(1)|state = State(total=total)|{LOOP} total += 1; state.commit()",
    f"seen = []|state = State(seen=seen)|{LOOP} seen += [1]; state.commit()",
    f"mask = torch.ones(1)|state = State(mask=mask)|mask = mask.double()|{LOOP} state.commit()",
    f"n = 0|state = State(n=n)|{LOOP} setattr(state, 'n', n + 1); n += 1; state.commit()",
    f"net = torch.nn.ReLU()|state = State(net=net)|{LOOP} net = torch.nn.Sequential(net); state.commit()",
    "step = 0|state = State(start=step)|for step in range(3): state.commit(); state.start = step",
    f"loss = 0|state = State(loss=loss)|{LOOP} loss = torch.rand(1); state.loss = loss; state.commit()",
]


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(("script", "advice"), WRONG.items(), ids=range(len(WRONG)))
def test_a_variable_that_a_resume_would_set_back_is_refused(tmp_path, script, advice, in_function):
    with pytest.raises(StateError, match=advice):
        execute(tmp_path, script, in_function)


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("script", RIGHT, ids=range(len(RIGHT)))
def test_a_script_that_resumes_right_is_not(tmp_path, script, in_function):
    assert execute(tmp_path, script, in_function) >= 2
