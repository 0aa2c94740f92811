"""Tells one version of a function from every other, whatever its comments and layout.

A fingerprint is a hash of the syntax tree, in which each global is replaced by what it holds. It
leaves out what cannot change a result: docstrings, annotations, the texts of errors, and the
function's own name. It is the same under every release of Python and PyTorch.
"""

import ast
import builtins
import functools
import hashlib
import sys
from collections.abc import Container, Mapping
from types import FunctionType, ModuleType
from typing import Any

from deformkit.compat._patches.source import definition
from deformkit.compat._patches.switches import ApplySwitch, unswitched

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "torchvision", "typing_extensions"}
# Around one of PyTorch's own functions, as in `F.grid_sample = torch.no_grad()(F.grid_sample)`.
_CONTEXT_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode", "contextlib")
_CACHED = type(functools.cache(len))
_WITHOUT_EFFECT = {"annotation", "ctx", "kind", "msg", "returns", "type_comment"}


def _is_from_library(value: Any) -> bool:
    # `functools.wraps` gives a wrapper the `__module__` of what it wraps.
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__")
    else:
        is_wrapper = not isinstance(value, type) and hasattr(value, "__wrapped__")
        home = getattr(type(value) if is_wrapper else value, "__module__", None)
    return str(home).partition(".")[0] in _LIBRARIES


def _undecorated(value: Any) -> tuple[Any, int]:
    """The project's function below libraries' decorators, and how many of those there are."""
    inner: Any = value
    wrappers = 0
    while type(inner) is _CACHED or (type(inner) is FunctionType and _is_from_library(inner)):
        if (wrapped := getattr(inner, "__wrapped__", None)) is None:
            break
        inner, wrappers = wrapped, wrappers + 1
    return (value, 0) if _is_from_library(inner) else (inner, wrappers)


def _dotted_name(node: Any) -> list[str]:
    """Empty unless the node is a name, or attributes of one."""
    if isinstance(node, ast.Attribute) and (path := _dotted_name(node.value)):
        return [*path, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _local_names(function: ast.FunctionDef) -> set[str]:
    names = set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef) and node is not function:
            names.add(node.name)
    return names


def _imported_libraries(function: ast.FunctionDef) -> dict[str, Any]:
    """Those that the function itself imports under another name."""
    nodes = (node for node in ast.walk(function) if isinstance(node, ast.Import))
    aliases = (alias for node in nodes for alias in node.names if alias.asname)
    return {str(alias.asname): sys.modules.get(alias.name) for alias in aliases}


class Version:
    """A function or an autograd function, as it is now.

    Attributes:
        fingerprint: 16 hexadecimal digits.
        has_source: whether all its code could be read. Without that, it is no checked version.
        kernels: by name, the functions of an extension that it calls; None for a missing one.
            They are not part of the fingerprint, as they are compared by running them.
    """

    def __init__(self, member: Any, kernel_names: Container[str]) -> None:
        self.has_source = True
        self.kernels: dict[str, Any] = {}
        self._kernel_names, self._seen = kernel_names, [member]
        self._reads: list[tuple[Mapping[str, Any], str, Any]] = []
        # A plain function's decorators stay in force around our code.
        is_class = isinstance(member, type)
        text = self._class(member) if is_class else self._function(member, is_decorated=False)
        self.fingerprint = hashlib.sha256(text.encode()).hexdigest()[:16]

    def rebound_name(self) -> str | None:
        """A name that it reads, and that has been given another value since."""
        for names, name, value in self._reads:
            if names.get(name) is not value:
                return name
        return None

    def _read(self, names: Mapping[str, Any], name: str) -> Any:
        self._reads.append((names, name, names.get(name)))
        return names.get(name)

    def _class(self, owner: type) -> str:
        members = vars(owner)
        methods = {name for name in members if hasattr(type(members[name]), "__get__")}
        methods |= {n for n in members if callable(members[n]) and not isinstance(members[n], type)}
        methods -= {"__dict__", "__weakref__", "__annotate__", "__annotate_func__"}
        if isinstance(members.get("apply"), ApplySwitch):
            methods.remove("apply")
        # Exporters add `symbolic` from outside.
        parts = [(n, self._value(self._read(members, n))) for n in sorted({*methods, "symbolic"})]
        return f"class({[self._value(base) for base in owner.__bases__]}, {parts})"

    def _function(
        self, function: FunctionType, wrappers: int = 0, is_decorated: bool = True
    ) -> str:
        code, names = unswitched(function).__code__, function.__globals__
        if (node := definition(code, names)) is None or code.co_freevars not in (
            (),
            ("__class__",),
        ):
            self.has_source = False
            return "unknown"
        # Decorators count through the syntax tree, which lacks one that was applied later.
        if wrappers > sum(ast.unparse(line) != "staticmethod" for line in node.decorator_list):
            return "wrapped"
        paths = (path for part in ast.walk(node) if len(path := _dotted_name(part)) > 1)
        extensions = {path[0] for path in paths if len(path) == 2 and path[1] in self._kernel_names}
        scope = (names, _imported_libraries(node), _local_names(node), extensions)
        parts = [node.args, node.body, node.decorator_list if is_decorated else []]
        defaults = [self._value(value) for value in function.__defaults__ or ()]
        return f"function({self._node(parts, *scope)}, {defaults})"

    def _value(self, value: Any) -> str:
        if value is None or isinstance(value, (bool, int, float, str)):
            return repr(value)
        if isinstance(value, staticmethod):
            value = value.__func__
        value, wrappers = _undecorated(value)
        is_wrapper = isinstance(value, FunctionType) and hasattr(value, "__wrapped__")
        if is_wrapper and value.__globals__.get("__name__") in _CONTEXT_DECORATORS:
            return "in a context"
        if _is_from_library(value) or isinstance(value, ModuleType):
            return f"library({getattr(value, '__name__', None) or value})"
        if not isinstance(value, (type, FunctionType)):
            return f"object({type(value).__name__})"
        if value in self._seen:
            return f"again({self._seen.index(value)})"
        self._seen.append(value)
        return self._class(value) if isinstance(value, type) else self._function(value, wrappers)

    def _global(self, path: list[str], names: dict[str, Any]) -> str:
        value, rest = self._read(names, path[0]), path[1:]
        if path[0] not in names:
            value = getattr(builtins, path[0], None)
        while rest and isinstance(value, ModuleType):
            # The first look loads what is lazy.
            getattr(value, rest[0], None)
            value = self._read(vars(value), rest.pop(0))
        if path[-1] in self._kernel_names:
            self.kernels[path[-1]] = getattr(value, rest[-1], None) if rest else value
            return f"kernel({path[-1]})"
        return ".".join([self._value(value), *rest])

    def _node(self, node: Any, *scope: Any) -> str:
        names, imported, local_names, extensions = scope
        if isinstance(node, list):
            return f"[{', '.join(self._node(n, *scope) for n in node if not _is_docstring(n))}]"
        if not isinstance(node, ast.AST):
            return repr(node)
        if (path := _dotted_name(node)) and path[0] not in local_names:
            if len(path) == 1 and path[0] in extensions:
                return "extension"
            return self._global(path, imported if path[0] in imported else names)
        if isinstance(node, ast.Raise):
            return f"raise({self._node(getattr(node.exc, 'func', node.exc), *scope)})"
        # Newer releases of Python add fields, which are empty in code that older ones can read.
        fields = [
            f"{name}={self._node(value, *scope)}"
            for name, value in sorted(ast.iter_fields(node))
            if name not in _WITHOUT_EFFECT and value is not None and value != []
        ]
        return f"{type(node).__name__}({', '.join(fields)})"
