"""Finds the code that does without an extension, which a stand-in would keep from running.

A program that catches the failure of an import and goes another way works without the patch, and
nobody has compared that way with our kernels. One that only reports the failure needs the stand-in.
"""

import ast
import linecache
from collections.abc import Iterator
from types import FrameType, ModuleType

from deformkit.compat._patches.source import syntax_tree

_IMPORT_ERRORS = {"BaseException", "Exception", "ImportError", "ModuleNotFoundError"}
_IMPORTS = (ast.Import, ast.ImportFrom)
_MACHINERY = ("importlib.", "_frozen_importlib", "_deformkit.", "deformkit.compat._patches.")


def _names(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _guards(tree: ast.Module) -> Iterator[tuple[list[ast.stmt], list[ast.stmt]]]:
    """Each block that survives an ImportError, with the statements that depend on the outcome."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                if handler.type is None or _names(handler.type) & _IMPORT_ERRORS:
                    if not isinstance(handler.body[-1], ast.Raise):
                        yield node.body, [*handler.body, *node.orelse]
                    break
        elif isinstance(node, ast.With) and "suppress(" in ast.unparse(node.items[0]):
            yield from [(node.body, [])] if _names(*node.items) & _IMPORT_ERRORS else []


def _imported(block: list[ast.stmt]) -> set[str]:
    aliases = (alias for node in block if isinstance(node, _IMPORTS) for alias in node.names)
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}


def _has_fallback(tree: ast.Module, block: list[ast.stmt], outcome: list[ast.stmt]) -> bool:
    # detectron2 and its descendants put classes that raise in the place of the real ones.
    if any(name.startswith("create_dummy") for name in _names(*outcome)):
        return False
    imported, is_none = _imported(block), False
    for node in (*outcome, *(node for node in block if not isinstance(node, _IMPORTS))):
        if isinstance(node, ast.Assign) and ast.unparse(node.value) == "None":
            is_none = True
        elif not isinstance(node, (ast.Expr, ast.Pass)) and ast.unparse(node) != "import warnings":
            return True
    is_used = False
    for part in ast.walk(tree):
        if isinstance(part, (ast.FunctionDef, ast.ClassDef)) and part.name in imported:
            return True
        if isinstance(part, ast.IfExp) and _names(part.test) & imported:
            return True
        if isinstance(part, ast.If) and _names(part.test) & imported:
            if not any(isinstance(node, ast.Raise) for node in (*part.body, *part.orelse)):
                return True
        elif isinstance(part, ast.Call):
            is_used = is_used or bool(_names(part) & imported)
    # Another module must be what tests for the None.
    return is_none and not is_used


def _imports_at(node: ast.AST, line: int) -> bool:
    """A call counts if it spells out a module's name. Those of test runners and loaders do not."""
    if isinstance(node, ast.Call):
        is_import = ast.unparse(node.func).endswith(("import_module", "__import__", "load_ext"))
        if not (is_import and node.args and isinstance(node.args[0], ast.Constant)):
            return False
    return isinstance(node, (*_IMPORTS, ast.Call)) and node.lineno <= line <= (node.end_lineno or 0)


def _fallback_at(frame: FrameType) -> bool | None:
    """None if the frame would pass an ImportError on."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    if linecache.getline(file, line, frame.f_globals).startswith(("from ", "import ")):
        return None
    tree = syntax_tree(file, frame.f_globals)
    found = [
        _has_fallback(tree, block, outcome)
        for block, outcome in _guards(tree)
        if any(_imports_at(part, line) for node in block for part in ast.walk(node))
    ]
    return any(found) if found else None


def module_with_fallback(frame: FrameType | None, package: str | None = None) -> str | None:
    """The module, if any, that goes its own way when the import in progress fails.

    It looks at the extension's `package`, by default its importer's, and at what imports that.
    Further out, a failure means that a whole library is missing, which is what a stand-in is for.
    """
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not f"{module}.".startswith(_MACHINERY):
            if (found := _fallback_at(frame)) is not None:
                return module if found else None
            top = module.partition(".")[0]
            if top != (package := package or top):
                break
        frame = frame.f_back
    return None


def optional_imports(module: ModuleType) -> set[str]:
    """The globals of a module whose import may fail without stopping the module."""
    tree = syntax_tree(str(vars(module).get("__file__")), vars(module))
    return {name for block, _ in _guards(tree) for name in _imported(block)}
