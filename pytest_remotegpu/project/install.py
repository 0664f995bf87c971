"""Writes the commands that install a selection, with pip or into a tool's environment."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

from .environments import Environment
from .metadata import names_in, parse_requirements
from .selection import Part, Selection

PIP = "python -m pip install"
# Without uv's configuration, so that the result is the same as pip's.
UV_PIP = "uv pip install --no-config --no-sources --break-system-packages"


def _command(tool: str, arguments: Sequence[str]) -> list[str]:
    return [f"{tool} {shlex.join(arguments)}"] if arguments else []


def _file_arguments(selection: Selection) -> list[str]:
    return [word for name in selection.files for word in ("-r", name)]


def pip_commands(selection: Selection, added: Sequence[str], tool: str = PIP) -> list[str]:
    project, extras = selection.project, selection.extras
    commands, arguments = [], []
    if project.is_package:
        if needed := _torch_build_requirements(selection, added):
            # In isolation it would be built against another torch than the one that runs it.
            commands += _command(tool, needed)
            arguments.append("--no-build-isolation")
        arguments += ["-e", f".[{','.join(extras)}]" if extras else "."]
    else:
        arguments += [*project.listed_dependencies(), *project.of_extras(extras)]
    if any("--hash" in line for line in selection.lines()):
        # If one requirement has a hash, pip demands hashes for everything in that command.
        commands[:0] = _command(tool, _file_arguments(selection))
    else:
        arguments += _file_arguments(selection)
    # Spelled out, since the machine's pip may be too old to know groups.
    groups = selection.lines_of(Part("group", name) for name in selection.groups)
    arguments += dict.fromkeys([*groups, *selection.packages, *added])
    return commands + _command(tool, arguments)


def _torch_build_requirements(selection: Selection, added: Sequence[str]) -> list[str]:
    """What must be installed first if the project builds against torch, else nothing."""
    project = selection.project
    if not project.builds_against_torch:
        return []
    names = names_in(project.build_requirements)
    at_run_time = [*selection.requirements(), *parse_requirements(added)]
    torch = [f"torch{each.specifier}" for each in at_run_time if each.name == "torch"] or ["torch"]
    tools = [name for name in ("setuptools", "wheel", "ninja") if name not in names]
    return list(dict.fromkeys([*project.build_requirements, *tools, *torch]))


def environment_commands(
    environment: Environment, selection: Selection, added: Sequence[str]
) -> list[str]:
    """The tool's own command, then uv for what that leaves out. uv keeps what is installed."""
    tool = f"uv pip install {shlex.quote(f'--python={environment.folder}')}"
    if environment.installs_project:
        listed = [*selection.lines_of(environment.uncovered), *selection.packages, *added]
        # The main requirements file of a locked project is an export of the lock.
        files = [
            name for name in selection.files if name != selection.project.main_requirement_file
        ]
        rest = _command(tool, [*(word for name in files for word in ("-r", name)), *listed])
    else:
        rest = pip_commands(selection, added, tool)
    # A build needs the environment's compilers.
    activate = [environment.activate] if environment.activate and rest else []
    return [environment.command, *activate, *rest]


def leaving_out(requirements: Sequence[str], environment: Environment) -> Environment:
    """Saves the download of locked packages that will be replaced. Only `uv sync` can do that."""
    if not environment.command.startswith("uv sync"):
        return environment
    options = (f"--no-install-package={name}" for name in names_in(requirements))
    return replace(environment, command=f"{environment.command} {shlex.join(options)}")


def replacement_commands(torch: Sequence[str], environment: Environment | None) -> list[str]:
    """Swaps CPU builds for the package index's. `torch==2.9` alone is satisfied by `2.9+cpu`."""
    names = names_in(torch)
    if not environment:
        return [*_command("python -m pip uninstall -y", names), *_command(PIP, torch)]
    options = [f"--python={environment.folder}", *(f"--reinstall-package={n}" for n in names)]
    return _command("uv pip install --no-config --no-sources", [*options, *torch])
