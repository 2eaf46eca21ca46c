"""Says what is wrong with each piece of Python on standard input. Executes none of them."""

from __future__ import annotations

import ast
import json
import sys

LONGEST = 1 << 20


def problem(mode: str, text: str) -> str | None:
    if len(text) > LONGEST:
        return f"is longer than {LONGEST} characters"
    try:
        tree = ast.parse(text, mode=mode)
    except SyntaxError as error:
        return f"not valid Python: {error.msg}, in its line {error.lineno or 1}"
    except (ValueError, RecursionError, MemoryError):
        return "not valid Python: it is nested too deeply, or holds a null character"
    if isinstance(tree, ast.Module):
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        if "run" not in functions:
            return "defines no function `run` at its top level"
    return None


json.dump([problem(*piece) for piece in json.load(sys.stdin.buffer)], sys.stdout)
