"""The source of code that is running."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any


@functools.lru_cache(4)
def _parse(text: str) -> tuple[ast.Module, CodeType]:
    # Python has already warned of whatever the file deserves.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
        return tree, compile(tree, "", "exec", dont_inherit=True)


def _read(file: str, names: dict[str, Any]) -> tuple[ast.Module, CodeType]:
    linecache.checkcache(file)
    try:
        return _parse("".join(linecache.getlines(file, names)))
    except (SyntaxError, ValueError):
        return _parse("")


def syntax_tree(file: str, names: dict[str, Any]) -> ast.Module:
    """Of a module whose globals are `names`. It is empty if the source is not to be had."""
    return _read(file, names)[0]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def definition(code: CodeType, names: dict[str, Any]) -> ast.FunctionDef | None:
    """None if there is no source, or if the file has changed since it was imported."""
    tree, compiled = _read(code.co_filename, names)
    # pytest compiles a file's assertions in its own way.
    if code not in _nested(compiled) and "@pytest_ar" not in code.co_names:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return node
    return None
