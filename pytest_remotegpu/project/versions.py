"""Projects that take their version from git tags, or use git in another way."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

from packaging.version import InvalidVersion, Version

from .git import git
from .metadata import Project

# A pattern that shows a build backend, and the variable that gives it a version without git.
_VARIABLES = {
    r"setuptools[-_]scm|use_scm_version": "SETUPTOOLS_SCM_PRETEND_VERSION_FOR_{}",
    r"hatch[-_]vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"pdm[-.]backend": "PDM_BUILD_SCM_VERSION",
    r"poetry[-_]dynamic[-_]versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv[-_]dynamic[-_]versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
}
_VERSION_FROM_GIT = re.compile(
    r"scm|vcs|versioneer|versioningit|dynamic.versioning|git.version|pbr"
)
# For `git grep`: Python code that runs git, or imports GitPython.
_CALLS_GIT = """["']git["' ]|^(import|from) git( |$)"""


def _build_files(project: Project) -> str:
    return "".join(map(project.text, ("pyproject.toml", "setup.py", "setup.cfg")))


def needs_git(project: Project, requirements: Iterable[str]) -> bool:
    """Whether the install or the tests are likely to run git, which some images lack."""
    return bool(
        _VERSION_FROM_GIT.search(_build_files(project))
        or any("git+" in line for line in requirements)
        or re.search(r"\bgit *=", project.text("pyproject.toml"))
        or git(project.folder, "grep", "-qE", _CALLS_GIT, "--", "*.py") is not None
    )


def version_variables(project: Project) -> dict[str, str]:
    text = _build_files(project)
    suffix = project.name.upper().replace("-", "_")
    variables = [
        variable.format(suffix).removesuffix("_FOR_")
        for mark, variable in _VARIABLES.items()
        if re.search(mark, text)
    ]
    fixed = "version" in project.described
    return dict.fromkeys(variables, _version(project)) if variables and not fixed else {}


def _version(project: Project) -> str:
    described = git(project.folder, "describe", "--tags", "--long", "--match", "*[0-9]*") or ""
    tagged = re.fullmatch(r"(?:.*[-/_])??v?(\d.*)-(\d+)-(g[0-9a-f]+)", described)
    released = re.search(r"^Version: (.+)", project.text("PKG-INFO"), re.MULTILINE)
    with contextlib.suppress(InvalidVersion):
        if tagged and tagged[2] == "0":
            return str(Version(tagged[1]))
        if tagged:
            *major, last = Version(tagged[1]).release
            return f"{'.'.join(map(str, [*major, last + 1]))}.dev{tagged[2]}+{tagged[3]}"
        if released:
            return str(Version(released[1]))
    return "0.1.dev0"
