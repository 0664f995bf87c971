"""Commands that fetch the tools which an install runs and the image may lack."""

from __future__ import annotations

import re
import shlex

# They run in the agent's folder, whose `tools/bin` is last on the PATH. The agent fetches uv.
_FROM_THE_PACKAGE_INDEX = "UV_TOOL_DIR=tools/envs UV_TOOL_BIN_DIR=tools/bin uv tool install -q {}"
# The package index has no official pixi or micromamba. It has rattler, which installs from conda.
_RATTLER = """import asyncio, sys, rattler as r
found = r.solve(["conda-forge"], sys.argv[1:], virtual_packages=r.VirtualPackage.detect())
asyncio.run(r.install(asyncio.run(found), "tools/" + sys.argv[1], show_progress=False))"""
_FROM_CONDA_FORGE = (
    "uv run -q --isolated --no-project --with 'py-rattler==0.30.*' "
    f"python -c {shlex.quote(_RATTLER)} {{0}}"
    " && mkdir -p tools/bin && ln -sf ../{0}/bin/{0} tools/bin/"
)
_COMMANDS = {
    "poetry": _FROM_THE_PACKAGE_INDEX,
    # Pipenv runs its own code with the project's Python, so its release must support that one.
    "pipenv": _FROM_THE_PACKAGE_INDEX.format('-p "$(command -v python)" pipenv'),
    # That extra pins PDM's own dependencies, whose new releases have broken it.
    "pdm": _FROM_THE_PACKAGE_INDEX.format("'pdm[locked]'"),
    **dict.fromkeys(("pixi", "micromamba"), _FROM_CONDA_FORGE),
}
GET_GIT = (
    "{ command -v git >/dev/null || "
    "{ apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y git; }; }"
)


def _runs(command: str, tool: str) -> bool:
    """Whether a shell command runs a tool without having installed it first."""
    before, found, after = command.partition(tool)
    starts_a_command = re.search(r"(^|[;&|(\n])\s*(\w+=\S*\s+)*$", before)
    return bool(found and starts_a_command and after[:1].isspace())


def tools_command(install: str, wants_git: bool) -> str:
    commands = [
        f"{{ command -v {tool} >/dev/null || {{ {fetch.format(tool)}; }}; }}"
        for tool, fetch in _COMMANDS.items()
        if _runs(install, tool)
    ]
    # Most projects can do without git, so an image that cannot install it is not an error.
    return " && ".join([*commands, *([f"{{ {GET_GIT} || true; }}"] if wants_git else [])])
