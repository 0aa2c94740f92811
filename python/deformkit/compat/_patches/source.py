"""The modules that are running, and their source."""

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any


def loaded_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its globals, which `vars` would make a lazy module load."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            yield name, object.__getattribute__(module, "__dict__")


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


def names_in(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


Block = list[ast.stmt]


def guarded_blocks(
    tree: ast.Module, errors: Sequence[str]
) -> Iterator[tuple[Block, Block, Block, str]]:
    """Each block that survives one of `errors`, with its handler, its `else` and that error."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            handlers = [(handler.type, handler.body, node.orelse) for handler in node.handlers]
        elif isinstance(node, ast.With) and "suppress(" in ast.unparse(node.items[0]):
            handlers = [(node.items[0].context_expr, [], [])]
        else:
            continue
        for types, handler, otherwise in handlers:
            named = names_in(types) if types else {"Exception"}
            if caught := [e for e in errors if named & {e, "Exception", "BaseException"}]:
                if not (handler and isinstance(handler[-1], ast.Raise)):
                    yield node.body, handler, otherwise, caught[0]
                break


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
