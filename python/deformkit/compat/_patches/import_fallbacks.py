"""Finds the code that does without an extension, which a stand-in would keep from running.

A program that catches the failure of an import and goes another way works without the patch, and
nobody has compared that way with our kernels. One that only reports the failure needs the stand-in.
"""

import ast
import linecache
from types import FrameType, ModuleType

from deformkit.compat._patches.source import guarded_blocks, names_in, syntax_tree

_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")
_IMPORTS = (ast.Import, ast.ImportFrom)
_MACHINERY = ("importlib.", "_frozen_importlib", "_deformkit.", "deformkit.compat._patches.")


def _imported(block: list[ast.stmt]) -> set[str]:
    aliases = (alias for node in block if isinstance(node, _IMPORTS) for alias in node.names)
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}


def _has_fallback(tree: ast.Module, block: list[ast.stmt], outcome: list[ast.stmt]) -> bool:
    # detectron2 and its descendants put classes that raise in the place of the real ones.
    if any(name.startswith("create_dummy") for name in names_in(*outcome)):
        return False
    imported, is_none = _imported(block), False
    for node in (*outcome, *(node for node in block if not isinstance(node, _IMPORTS))):
        if isinstance(node, ast.Assign) and ast.unparse(node.value) == "None":
            is_none = True
        elif not isinstance(node, (ast.Expr, ast.Pass)) and ast.unparse(node) != "import warnings":
            return True
    is_used, refusals = False, set[ast.AST]()
    for part in ast.walk(tree):
        if isinstance(part, (ast.FunctionDef, ast.ClassDef)) and part.name in imported:
            return True
        if isinstance(part, ast.Call):
            is_used = is_used or bool(names_in(part) & imported)
        elif _refuses(part):
            refusals.update(ast.walk(part.test))  # type: ignore[attr-defined]
        elif part not in refusals and any(_is_name(node, imported) for node in _tested(part)):
            return True
    # Another module must be what tests for the None.
    return is_none and not is_used


def _refuses(node: ast.AST) -> bool:
    """Whether it is a test that raises, and so offers no other way."""
    if isinstance(node, ast.If):
        return any(isinstance(line, ast.Raise) for line in (*node.body, *node.orelse))
    return isinstance(node, ast.Assert)


def _is_name(node: ast.AST, names: set[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _tested(node: ast.AST) -> list[ast.AST]:
    """What a node branches on or compares."""
    if isinstance(node, (ast.If, ast.IfExp)):
        return list(ast.walk(node.test))
    is_test = isinstance(node, (ast.BoolOp, ast.Compare, ast.UnaryOp))
    return list(ast.iter_child_nodes(node)) if is_test else []


def _imports_at(node: ast.AST, line: int, calls_importer: bool) -> bool:
    """A call counts if it spells out a module's name. Those of test runners and loaders do not."""
    if isinstance(node, ast.Call) and not calls_importer:
        is_import = ast.unparse(node.func).endswith(("import_module", "__import__", "load_ext"))
        if not (is_import and node.args and isinstance(node.args[0], ast.Constant)):
            return False
    return isinstance(node, (*_IMPORTS, ast.Call)) and node.lineno <= line <= (node.end_lineno or 0)


def _fallback_at(frame: FrameType, callee: FrameType | None) -> bool | None:
    """None if the frame would pass an ImportError on."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    if linecache.getline(file, line, frame.f_globals).startswith(("from ", "import ")):
        return None
    tree = syntax_tree(file, frame.f_globals)
    found = []
    for block, handler, otherwise, _ in guarded_blocks(tree, _IMPORT_ERRORS):
        # The project's own function may import for it, as in `try: DCN = load_dcn()`.
        calls_importer = callee is not None and callee.f_code.co_name != "<module>"
        calls_importer &= any(isinstance(node, (ast.Assign, ast.Return)) for node in handler)
        parts = (part for node in block for part in ast.walk(node))
        if any(_imports_at(part, line, calls_importer) for part in parts):
            found.append(_has_fallback(tree, block, [*handler, *otherwise]))
    return any(found) if found else None


def import_guard(frame: FrameType | None, package: str | None = None) -> tuple[str, bool] | None:
    """The module, if any, that survives if the import in progress fails, and if it has a fallback.

    It looks at the extension's `package`, by default its importer's, and at what imports that.
    Further out, a failure means that a whole library is missing, which is what a stand-in is for.
    """
    callee = None
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not f"{module}.".startswith(_MACHINERY):
            top = module.partition(".")[0]
            is_outside = top != (package := package or top)
            if (found := _fallback_at(frame, None if is_outside else callee)) is not None:
                return module, found
            if is_outside:
                break
            callee = frame
        frame = frame.f_back
    return None


def optional_imports(module: ModuleType) -> dict[str, bool]:
    """The globals whose import may fail without stopping a module, and if they are then defined."""
    tree = syntax_tree(str(vars(module).get("__file__")), vars(module))
    assigned = names_in(
        *(t for n in ast.walk(tree) if isinstance(n, ast.Assign) for t in n.targets)
    )
    blocks = (block for block, *_ in guarded_blocks(tree, _IMPORT_ERRORS))
    return {name: name in assigned for block in blocks for name in _imported(block)}
