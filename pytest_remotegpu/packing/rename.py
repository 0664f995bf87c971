"""Shortens the identifiers that nothing outside the program can see."""

from __future__ import annotations

import ast
import builtins
import itertools
import keyword
import string
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from .shake import defined_name, is_called_from_outside, is_fixture

_NAMED = (ast.FunctionDef, ast.ClassDef, ast.ExceptHandler, ast.alias)


def _short_names(letters: str, taken: Collection[str]) -> Iterator[str]:
    for length in itertools.count(1):
        for name in map("".join, itertools.product(letters, repeat=length)):
            if name not in taken and not keyword.iskeyword(name):
                yield name


def _variables(tree: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Each node that names a variable, with the field that holds the name."""
    methods = {
        id(each) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for each in node.body
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node, "id"
        elif isinstance(node, ast.arg):
            yield node, "arg"
        elif isinstance(node, _NAMED) and node.name and id(node) not in methods:
            yield node, "name"


def _apply(places: Iterable[tuple[ast.AST, str]], names: dict[str, str]) -> None:
    for node, field in places:
        setattr(node, field, names.get(getattr(node, field), getattr(node, field)))


def _functions(tree: ast.Module) -> Iterator[ast.FunctionDef]:
    for node in tree.body:
        for each in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(each, ast.FunctionDef):
                yield each


def _rename_locals(function: ast.FunctionDef, fixed: set[str], keywords: set[str]) -> None:
    """Every function reuses the same few letters, which compresses well."""
    places = [(node, field) for node, field in _variables(function) if node is not function]
    fixed = set(fixed)
    for node in ast.walk(function):
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            fixed.update(node.names)
        elif isinstance(node, ast.alias):
            fixed.add(node.asname or node.name)
        elif isinstance(node, ast.arg) and node.arg in keywords:
            fixed.add(node.arg)
    if function.name.startswith("pytest_"):
        # pluggy passes a hook's arguments by name.
        fixed.update(each.arg for each in function.args.args if each.arg != "self")
    bound = [
        getattr(node, field)
        for node, field in places
        if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    ]
    chosen = [name for name in dict.fromkeys(bound) if name not in fixed]
    chosen = [name for name in chosen if not is_called_from_outside(name)]
    others = {getattr(node, field) for node, field in places}.difference(chosen)
    _apply(places, dict(zip(chosen, _short_names(string.ascii_lowercase, others), strict=False)))


def _module_level_names(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        else:
            for each, field in _variables(node):
                yield getattr(each, "asname", None) or getattr(each, field)


def _class_level_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        for each in node.body if isinstance(node, ast.ClassDef) else ():
            if name := defined_name(each):
                yield name
            elif isinstance(each, ast.AnnAssign):
                yield ast.unparse(each.target)


def _is_own(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


def _rename_members(nodes: Collection[ast.AST]) -> None:
    """Those that are reached only through `self`, in classes that have no base and are none."""
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    bases = {ast.unparse(base).rpartition(".")[2] for node in classes for base in node.bases}
    shared = {node.attr for node in nodes if isinstance(node, ast.Attribute) and not _is_own(node)}
    # A string may be a name for `getattr`.
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
    for owner in classes:
        if owner.bases or owner.name in bases:
            continue
        methods = [each for each in owner.body if isinstance(each, ast.FunctionDef)]
        others = (each for each in owner.body if each not in methods or is_fixture(each))
        fixed = {*shared, *strings, *(getattr(*p) for each in others for p in _variables(each))}
        places: list[tuple[ast.AST, str]] = [(method, "name") for method in methods]
        places += [(each, "attr") for each in ast.walk(owner) if _is_own(each)]
        names = dict.fromkeys(getattr(*place) for place in places)
        chosen = [name for name in names if name not in fixed and not is_called_from_outside(name)]
        short = _short_names(string.ascii_lowercase, {*names, *shared})
        _apply(places, dict(zip(chosen, short, strict=False)))


def shorten_names(trees: Collection[ast.Module], entries: Collection[str]) -> None:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    _rename_members(nodes)
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    for tree in trees:
        module_level = {*_module_level_names(tree), *vars(builtins)}
        for function in _functions(tree):
            _rename_locals(function, module_level, keywords)

    places = [place for tree in trees for place in _variables(tree)]
    uses = Counter(getattr(node, field) for node, field in places)
    ours = {defined_name(node) for tree in trees for node in tree.body}
    foreign = {
        name
        for node in nodes
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level)
        for alias in node.names
        for name in (alias.name, alias.asname)
    }
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    hooks = (n for n in nodes if isinstance(n, ast.FunctionDef) and n.name.startswith("pytest_"))
    fixed = {
        *entries,
        # Another module may define a name that is also a hook's parameter.
        *(each.arg for hook in hooks for each in hook.args.args),
        *foreign,
        *attributes,
        *keywords,
        *_class_level_names(nodes),
        *vars(builtins),
    }
    chosen = [name for name in uses if name in ours and name not in fixed]
    chosen = [name for name in chosen if not is_called_from_outside(name)]
    _apply(places, dict(zip(chosen, _short_names(string.ascii_uppercase, uses), strict=False)))
