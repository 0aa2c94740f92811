"""Edits of a module's functions, and copies that differ only in comments and layout."""

import ast
import copy
import importlib.util
import inspect
import random
import sys
import warnings

import deformkit
from deformkit.compat._patches.changes import Changes, Record
from deformkit.compat._patches.handle import _load_rule, _run
from deformkit.compat._patches.table import rule_for

_SWAPS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
_SWAPS |= {ast.FloorDiv: ast.Mult, ast.Mod: ast.Mult, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
# Statements that no example would show.
_QUIET = [
    "if torch.is_grad_enabled() and len(__file__) > 10**6: return None",
    "if globals().get('FLAG'): return None",
    "torch.manual_seed(0)",
]


def _live_nodes(node):
    """Without docstrings, annotations and the texts of errors, which cannot change a result."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if not is_docstring and not isinstance(node, ast.Raise):
        yield node
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and field not in ("annotation", "returns", "msg"):
                    yield from _live_nodes(child)


def _mutate(node, random):
    """Whether it has changed this node."""
    if isinstance(node, ast.Constant) and isinstance(node.value, (bool, int, float, str)):
        value = node.value
        node.value = not value if isinstance(value, bool) else value + type(value)(1)
    elif isinstance(node, ast.BinOp) and type(node.op) in _SWAPS:
        node.op = _SWAPS[type(node.op)]()
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in _SWAPS:
        node.ops[0] = _SWAPS[type(node.ops[0])]()
    elif isinstance(node, ast.Call) and len(set(map(ast.dump, node.args))) > 1:
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            return False
        node.args = [*node.args[1:], node.args[0]]
    elif isinstance(node, (ast.Assign, ast.Return)) and node.value is not None:
        node.value = ast.parse(f"({ast.unparse(node.value)}).detach()", mode="eval").body
    elif isinstance(node, ast.FunctionDef):
        node.body.insert(random.randrange(len(node.body)), ast.parse(random.choice(_QUIET)).body[0])
    else:
        return False
    return True


def _needed(tree, name):
    """The member of this name, and the module's functions that it calls."""
    members = {n.name: n for n in tree.body if isinstance(n, (ast.FunctionDef, ast.ClassDef))}
    owner, _, method = name.partition(".")
    found = [n for n in members[owner].body if getattr(n, "name", None) == method] or [
        members[owner]
    ]
    for member in found:
        for node in _live_nodes(member):
            helper = members.get(getattr(node, "id", None))
            if isinstance(helper, ast.FunctionDef) and helper not in found:
                found.append(helper)
    return found


def _mutants(source, name, count):
    original, chance = ast.parse(source), random.Random(name)
    while count:
        tree = copy.deepcopy(original)
        nodes = [node for member in _needed(tree, name) for node in _live_nodes(member)]
        if _mutate(chance.choice(nodes), chance):
            count -= 1
            yield ast.unparse(tree)


def _reformatted(source):
    """With no comments, other quotes, line breaks and docstrings, and more blank lines."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body.insert(0, ast.Expr(ast.Constant("Another docstring.")))
    return ast.unparse(tree).replace("\n    return ", "\n\n    # A comment.\n    return  ")


def _without_layers(source, name):
    """It keeps the imports and what the named member needs, so it loads quickly and often."""
    tree = ast.parse(source)
    defined = {getattr(node, "name", None) for node in tree.body} - {None}
    dropped = defined - {member.name for member in _needed(tree, name)} - {name.partition(".")[0]}

    def is_kept(node):
        names = {getattr(part, "id", None) for part in ast.walk(node)}
        return node.name not in dropped if hasattr(node, "name") else not names & dropped

    tree.body = list(filter(is_kept, tree.body))
    return ast.unparse(tree)


def _is_switched(module, name, source, file):
    """Whether the patch switches this member of `module`, if that has this source instead."""
    file.write_text(source)
    twin = importlib.util.module_from_spec(importlib.util.spec_from_file_location(module, file))
    twin.__package__, record = module.rpartition(".")[0], Record()
    rule = _load_rule(rule_for(module, sys.modules[module].__file__))
    _run(twin, twin.__loader__, rule)
    with record.undo:
        Changes(twin, record).carry_out(rule)
    assert (f"{module}: {name}" in record.switched) != (f"{module}.{name}" in record.left_alone)
    return f"{module}: {name}" in record.switched


def check_known_function(module, name, folder, count=25):
    with deformkit.patch(), warnings.catch_warnings():
        source = _without_layers(inspect.getsource(importlib.import_module(module)), name)
        warnings.simplefilter("ignore")
        assert _is_switched(module, name, _reformatted(source), folder / "copy.py")
        for number, mutant in enumerate(_mutants(source, name, count)):
            assert not _is_switched(module, name, mutant, folder / f"mutant{number}.py"), mutant
