"""What the script's text says about the frames that call us. Without the text, nothing."""

import ast
import functools
import linecache
import warnings

Loop = ast.For | ast.While


@functools.lru_cache(maxsize=32)
def tree(file: str) -> ast.Module | None:
    if not (lines := linecache.getlines(file)):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them already.
            return ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        return None


def spans(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr, line: int) -> bool:
    return first.lineno <= line <= (last.end_lineno or last.lineno)


@functools.lru_cache(maxsize=1024)
def loops_around(file: str, line: int) -> list[Loop]:
    """The loops whose body holds the line, outermost first."""
    root = tree(file)
    loops = [node for node in ast.walk(root) if isinstance(node, Loop)] if root else []
    return [loop for loop in loops if spans(loop.body[0], loop.body[-1], line)]
