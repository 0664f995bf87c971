"""How to make a machine ready: the settings, and detection for what they leave open."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from ..providers.base import Provider, Workload
from ..settings import Settings
from . import frameworks
from .git import git
from .install import find_uv_lock, ignored_files, select
from .interpreter import Interpreter, choose_interpreter
from .metadata import Project, nearest_project, parse_requirements
from .versions import version_variables

_UV_PIP = "uv pip install --no-config --no-sources --break-system-packages"


@dataclass
class Recipe:
    interpreter: Interpreter
    install: str
    install_origin: str
    workload: Workload = field(default_factory=Workload)
    keep_torch: bool = False
    # The modules through which the default `check` computes, where they are installed.
    frameworks: list[str] = field(default_factory=list)
    frameworks_used: list[str] = field(default_factory=list)
    # The same as a detected `install`, for a machine that has uv.
    uv_install: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def make_recipe(project: Project, root: Path, settings: Settings, provider: Provider) -> Recipe:
    interpreter = choose_interpreter(project, root, settings)
    added = list(settings.with_)
    if provider.in_place:
        chosen = interpreter if settings.python else Interpreter(None, (), "this one")
        return Recipe(chosen, _given_install(settings), settings.origins.get("install", "none"))

    selection = select(project, settings.extras)
    declared = [*selection.requirements(), *parse_requirements(added)]
    optional = [line for lines in project.extras.values() for line in lines]
    mentioned = list(parse_requirements([*optional, *project.mentioned_in_setup()]))
    used = frameworks.frameworks_in(declared) or frameworks.frameworks_in(mentioned)[:1]
    # Numba serves many projects on the CPU alone, so beside another framework it is left as it is.
    used = [name for name in used if name != "numba" or len(used) == 1]

    recipe = Recipe(interpreter, _given_install(settings), settings.origins.get("install", ""))
    recipe.frameworks_used = used
    checkable = ("torch", "jax", "cupy", "warp")
    recipe.frameworks = [name for name in checkable if name in used or not used]
    recipe.variables = version_variables(project)
    lock = find_uv_lock(project, root)
    reason = f"the project uses {' and '.join(used)}" if used else "the project names no framework"
    cuda = 13.0 if frameworks.asks_for_cuda_13(declared) else None
    conflict = None
    if lock and (locked := frameworks.locked_cuda(lock)):
        cuda, reason = locked, f"uv.lock has packages for CUDA {locked:g}"
    elif provider.image_torch and not settings.image:
        conflict = frameworks.torch_conflict(declared, provider.image_torch)
    if conflict:
        reason = f"the project needs {conflict}, which the PyTorch image lacks"
        cuda = 13.0 if frameworks.needs_cuda_13_torch(conflict) else cuda
    recipe.workload = Workload(not conflict and ("torch" in used or not used), cuda, reason)
    if settings.install is not None:
        if settings.extras:
            recipe.notices.append("`extras` has no effect, since `install` is set.")
        return recipe

    major = int(settings.cuda or cuda or 12)
    if project.name not in ("jax", "cupy", "numba", "numba-cuda", "warp-lang"):
        added += frameworks.cuda_builds(used, declared, max(12, major))
    recipe.install = selection.uv_command(lock, added) if lock else selection.pip_command(added)
    recipe.install_origin = f"detected: {'uv.lock, ' if lock else ''}{selection.describe()}"
    # uv would not see the packages that an environment of our own inherits.
    if not lock and provider.rents and not provider.reuses_machines:
        recipe.uv_install = selection.pip_command(added, _UV_PIP)
    recipe.keep_torch = provider.rents and not lock and not conflict
    if ignored := ignored_files(project, root, bool(lock)):
        recipe.notices.append(
            f"The install does not honour {' or '.join(ignored)}, so versions may differ from "
            "yours. To use your own tool, set `install`."
        )
    return recipe


def prepare_for_project_here(provider: Provider) -> None:
    """For a command outside pytest: see the offers that a run in this folder would."""
    here = Path.cwd().resolve()
    root = Path(git(here, "rev-parse", "--show-toplevel") or here)
    recipe = make_recipe(nearest_project(here, root), root, provider.settings, provider)
    provider.prepare(recipe.workload)


def _given_install(settings: Settings) -> str:
    if not settings.with_:
        return settings.install or ""
    # The line break keeps a comment or `&` at the command's end from swallowing the rest.
    commands = [f"( {settings.install}\n)"] if settings.install else []
    commands.append(f"python -m pip install {shlex.join(settings.with_)}")
    return " && ".join(commands)
