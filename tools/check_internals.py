"""Fails if any file of the package but _runtime/internals.py names PyTorch's internals.

_torch_version.py may too, for the releases that will never change.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parents[1] / "python/deformkit"
HOME = "_runtime/internals.py"
PRIVATE = re.compile(r"_(?!_)\w+")
# Public by their spelling, but deprecated or experimental.
UNSTABLE = re.compile(
    r"torch\.(jit|fx\.experimental|onnx\.(utils|symbolic_\w+|\w+_custom_op_symbolic))\b"
)
# An object's type is not known here, so its private members are recognised by their names.
OBJECTS = (
    torch.nn.Module(),
    torch.empty(0),
    torch.ops.aten.add.Tensor,
    torch.library.Library("aten", "IMPL"),
)
PRIVATE_MEMBERS = {name for thing in OBJECTS for name in dir(thing) if PRIVATE.fullmatch(name)}


def imported_names(tree: ast.AST) -> Iterator[tuple[int, str, str]]:
    """For each import: its line, the name that it binds, and the dotted path that it names."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield node.lineno, alias.asname or alias.name, prefix + alias.name


def defined_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def is_internal(path: str) -> bool:
    first, *rest = path.split(".")
    # The names under torch.ops belong to the libraries that define those operators.
    parts = rest[3:] if rest[:1] == ["ops"] else rest
    return first == "torch" and bool(UNSTABLE.match(path) or any(map(PRIVATE.fullmatch, parts)))


def internals_in(tree: ast.AST, our_names: set[str]) -> Iterator[tuple[int, str]]:
    imports = {}
    for line, name, path in imported_names(tree):
        imports[name] = path
        if is_internal(path):
            yield line, path
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute):
            continue
        root, _, rest = ast.unparse(node).partition(".")
        if root in imports:
            if is_internal(path := f"{imports[root]}.{rest}"):
                yield node.lineno, path
        elif node.attr in PRIVATE_MEMBERS - our_names:
            yield node.lineno, node.attr


def main(package: Path) -> int:
    files = sorted(set(package.rglob("*.py")) - {package / HOME, package / "_torch_version.py"})
    trees = {file: ast.parse(file.read_text()) for file in files}
    our_names = {name for tree in trees.values() for name in defined_names(tree)}
    faults = [
        f"{file}:{line}: move {name} to {HOME}, with the reason for using it"
        for file, tree in trees.items()
        for line, name in dict(internals_in(tree, our_names)).items()
    ]
    print("\n".join(faults) or f"Only {HOME} names PyTorch's internals.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(PACKAGE))
