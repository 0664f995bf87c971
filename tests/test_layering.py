"""Imports point downward only, as docs/architecture.md draws it."""

import ast
import sys
from pathlib import Path

import pytest

from pytest_remotegpu import registry

PACKAGE = Path(__file__).parents[1] / "pytest_remotegpu"
BASICS = {"errors", "values", "options", "settings", "hookspecs", "accounts", "paths", "text"}
BASICS |= {"confinement", "packing", "processes", "protocol", "registry"}
MAY_IMPORT = {
    "packing": set(),
    "protocol": {"typing_extensions"},
    "scheduling": {"protocol"},
    "agent": {"protocol", "scheduling", "pytest"},
    "core": {"protocol", "scheduling", "errors", "text"},
    "providers": {"core", "agent", *BASICS, "requests", "tenacity", "pluggy"},
    "project": {"providers", "core", *BASICS, "packaging", "pathspec", "dependency_groups"},
    "links": {"providers", "core", "agent", *BASICS},
    "results": {"core", *BASICS, "rich", "junitparser"},
    "github": {"results", "core", *BASICS, "requests", "tenacity"},
    "testing": {"cli", "engine", "state", "providers", "links", "core", *BASICS}
    | {"pytest", "junitparser"},
    "cache": {"core", *BASICS},
    "state": {"providers", "results", "core", *BASICS, "filelock"},
    "job": {
        "cache",
        "state",
        "engine",
        "results",
        "project",
        "links",
        "providers",
        "core",
        *BASICS,
    },
    "engine": {"cache", "state", "project", "links", "providers", "core", *BASICS},
    "frontend": {
        "engine",
        "job",
        "project",
        "state",
        "results",
        "github",
        "providers",
        "core",
        "agent",
    }
    | {*BASICS, "pytest", "rich", "coverage", "packaging"},
    "cli": {"frontend", "engine", "job", "state", "results", "github", "project", "links"}
    | {"selftest", "providers", "core", *BASICS, "pytest", "rich"},
    "selftest": {"frontend", "engine", "job", "project", "links", "providers", "core", "agent"}
    | {*BASICS, "pytest"},
}
MAY_IMPORT["bisection"] = MAY_IMPORT["cli"] | {"cli"}
MAY_IMPORT["cli"] |= {"bisection"}
# The action's steps and a provider's commands are entry points, above the command line.
MAY_IMPORT["github/action"] = (
    MAY_IMPORT["cli"] | MAY_IMPORT["github"] | {"cache", "cli", "coverage", "filelock"}
)
MAY_IMPORT["providers/vast_serverless/commands"] = MAY_IMPORT["cli"] | {"cli"}
NOT_IN_THE_CORE = {"os", "io", "time", "datetime", "random", "socket", "subprocess", "threading"}


def imports_of(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        package = path.relative_to(PACKAGE).parts[:-1]
        if "/".join(package) in MAY_IMPORT.keys() - {layer}:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                names = [node.module] if node.module else [alias.name for alias in node.names]
                yield from ((*base, *name.split("."))[0] for name in names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports(layer):
    imported = set(imports_of(layer))
    assert imported - sys.stdlib_module_names - {layer} <= MAY_IMPORT[layer]
    assert layer not in ("core", "scheduling") or not imported & NOT_IN_THE_CORE


def test_only_providers_tell_one_provider_from_another():
    """All other code asks a trait, so that a provider from another package is treated alike."""
    names = registry.providers().keys() - {"ssh"}  # That is also a link's name.
    found = []
    for path in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "providers").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            compared = ast.walk(node) if isinstance(node, ast.Compare | ast.MatchValue) else ()
            constants = {each.value for each in compared if isinstance(each, ast.Constant)}
            if constants & names or getattr(node, "attr", "") == "tenancy":
                found.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert found == []


def test_every_package_has_its_place():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages == {layer.partition("/")[0] for layer in MAY_IMPORT}
