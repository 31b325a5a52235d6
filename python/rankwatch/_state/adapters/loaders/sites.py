"""Where in the script an iterator is made or asked, in terms that hold in the next process.

A resumed script may look at a batch, or make a pass for statistics, before it gets back to the
loop that was interrupted. Only the place tells them apart.
"""

import ast
import dis
import functools
import inspect
import linecache
import sys
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

from ...._util import source

#: A function's name, a line's text, and how many lines above have that text. Most edits keep it.
Line = tuple[str, str, int]
Site = tuple[Line, ...]
Places = list[tuple[CodeType, int]]

_FOR_ITER = dis.opmap["FOR_ITER"]


class Call(NamedTuple):
    #: From the innermost frame that is no generator, outwards.
    site: Site
    code: CodeType
    line: int
    is_for_loop: bool
    is_through_generator: bool
    #: Through a generator that starts a new epoch when one ends.
    is_endless: bool
    #: Whether the script can come here more than once.
    is_repeated: bool
    #: How many loops it lies in, and how many more within generators.
    depth: int
    inner_depth: int

    def knows(self, site: Site) -> bool:
        """Whether this file still has the innermost line of `site`."""
        return site[0][1] in map(str.strip, linecache.getlines(self.code.co_filename))


def stack() -> list[FrameType]:
    """The frames that are not rankwatch's, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if not _is_ours(frame)]


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("rankwatch.")


def places() -> Places:
    """Outermost first."""
    return [(frame.f_code, frame.f_lineno) for frame in reversed(stack())]


def here(outer: set[CodeType]) -> Call:
    """The stack ends with the first frame that runs any of `outer`."""
    frames = stack()
    generators = []
    while len(frames) > 1 and frames[0].f_code.co_flags & inspect.CO_GENERATOR:
        generators.append(frames.pop(0))
    last = next((n for n, frame in enumerate(frames) if frame.f_code in outer), len(frames))
    frames = frames[: last + 1]
    return Call(
        site=tuple(
            _line(one.f_code.co_filename, one.f_code.co_name, one.f_lineno) for one in frames
        ),
        code=frames[0].f_code,
        line=frames[0].f_lineno,
        is_for_loop=_is_at_a_for(frames[0]),
        is_through_generator=bool(generators),
        is_endless=any(map(_loops, generators)),
        is_repeated=any(_loops(one) or not source.tree(one.f_code.co_filename) for one in frames),
        depth=sum(_loops(one) + _is_at_a_for(one) for one in frames),
        inner_depth=sum(_loops(one) + _is_at_a_for(one) for one in generators),
    )


def _is_at_a_for(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _FOR_ITER


def _loops(frame: FrameType) -> int:
    return len(source.loops_around(frame.f_code.co_filename, frame.f_lineno))


@functools.lru_cache(maxsize=1024)
def _line(file: str, function: str, number: int) -> Line:
    lines = [line.strip() for line in linecache.getlines(file)[:number]]
    if not 0 < number == len(lines):
        return function, "", number
    return function, lines[-1], lines.count(lines[-1]) - 1


def is_made_anew(made: Call) -> bool:
    """Whether the loop around this commit replaces the iterator at the start of each round."""
    if made.is_through_generator or not made.is_repeated:
        return False
    frame = _running(made.code)
    loops = source.loops_around(made.code.co_filename, frame.f_lineno) if frame else []
    if frame is None or not loops:
        return False
    return any(
        isinstance(statement, ast.Assign)
        and source.spans(statement, statement, made.line)
        and made.line < frame.f_lineno
        for statement in loops[-1].body
    )


def is_about_to_break(loop: Call) -> bool:
    """Whether an `if ...: break` below this commit will end the `for` loop. A resume skips it."""
    if not loop.is_for_loop or loop.is_endless or (frame := _running(loop.code)) is None:
        return False
    tests = _tests_below(loop.code.co_filename, loop.line, frame.f_lineno)
    if not tests:
        return False
    variables = frame.f_locals
    try:
        return any(eval(test, frame.f_globals, variables) for test in tests)
    except Exception:  # It is the script's to meet, if it gets that far.
        return False
    finally:
        # Before Python 3.13 this is a copy, which would keep a step's tensors alive.
        is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and sys.gettrace() is None:
            variables.clear()


@functools.lru_cache(maxsize=256)
def _tests_below(file: str, header: int, line: int) -> list[CodeType]:
    """Only those that read variables which nothing changes on the way there."""
    loops = source.loops_around(file, line)
    if not loops or not loops[-1].lineno <= header < loops[-1].body[0].lineno:
        return []
    tests: list[CodeType] = []
    assigned: set[str] = set()
    for statement in loops[-1].body:
        if statement.lineno <= line:
            continue
        if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Break | ast.Return):
            parts = list(ast.walk(statement.test))
            if all(map(_only_reads, parts)) and assigned.isdisjoint(map(ast.unparse, parts)):
                tests.append(compile(ast.Expression(statement.test), file, "eval"))
        for part in ast.walk(statement):
            if isinstance(part, ast.Continue):
                return tests
            if isinstance(getattr(part, "ctx", None), ast.Store):
                assigned.add(ast.unparse(part))
    return tests


def _only_reads(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("len", "min", "max", "int")
    return not isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)


def _running(code: CodeType) -> FrameType | None:
    return next((frame for frame in stack() if frame.f_code is code), None)
