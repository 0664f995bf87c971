"""How to make a machine ready: the settings, and detection for what they leave open."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..providers.base import Provider, Workload
from ..settings import Settings
from . import checks, cmake, frameworks, install
from .conda import Pixi, conda_environment, unused_conda_files
from .environments import Environment, find_workspace, locked_environment
from .git import git
from .interpreter import Interpreter, choose_interpreter
from .metadata import Project, names_in, nearest_project, parse_requirements
from .selection import Selection, select
from .toolkit import toolkit_use
from .tools import tools_command
from .versions import needs_git, version_variables
from .workload import ImageChoice
from .worktree import is_uploaded

_LOCK_FILES = (
    *("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock"),
    *("pixi.lock", "conda-lock.yml"),
)
# A framework's own repository builds it, and needs no other build.
_FRAMEWORK_PROJECTS = ("jax", "cupy", "numba", "numba-cuda", "warp-lang")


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
    # The command that fetches the tools which `install` runs.
    tools: str = ""
    # The environment that a detected `install` creates, if it does not use the image's.
    environment: Environment | None = None
    # The version for the build backend, in case git cannot tell it on the machine.
    version_variables: dict[str, str] = field(default_factory=dict)
    # Whether only tox's settings name the test dependencies.
    uses_tox: bool = False
    notices: list[str] = field(default_factory=list)

    @property
    def activate(self) -> str | None:
        """The `activate` of the machine's `SetupSpec`."""
        if self.environment:
            return self.environment.activate or None
        return "" if self.interpreter.command or re.search("conda|mamba", self.install) else None


def make_recipe(project: Project, root: Path, settings: Settings, provider: Provider) -> Recipe:
    interpreter = choose_interpreter(project, root, settings)
    recipe = Recipe(interpreter, _given_install(settings), settings.origins.get("install", "none"))
    if provider.traits.in_place:
        recipe.interpreter = interpreter if settings.python else Interpreter(None, (), "this one")
        return recipe

    detection = _Detection(project, root, settings, provider, interpreter.versions)
    used = recipe.frameworks_used = detection.frameworks_used()
    checkable = ("torch", "jax", "cupy", "warp")
    recipe.frameworks = [name for name in checkable if name in used or not used]
    recipe.uses_tox = detection.selection.uses_tox
    recipe.workload = detection.image.workload(used, detection.environment, detection.replacements)
    recipe.version_variables = version_variables(project)
    if settings.install is None:
        detection.add_install(recipe)
    elif settings.extras:
        recipe.notices.append("`extras` has no effect, since `install` is set.")
    wants_git = provider.traits.billed and needs_git(project, detection.selection.lines())
    recipe.tools = tools_command(recipe.install, wants_git)
    return recipe


class _Detection:
    def __init__(
        self,
        project: Project,
        root: Path,
        settings: Settings,
        provider: Provider,
        pythons: tuple[str, ...],
    ) -> None:
        self.project, self.root, self.settings, self.provider = project, root, settings, provider
        pixi = Pixi.find(self._find)
        for_pixi = [name for name in settings.extras if pixi and pixi.knows(name)]
        own = {part.name for part in Selection(project).available()}
        extras = [name for name in settings.extras if name in own or name not in for_pixi]
        workspace = find_workspace(project, root)
        self.selection = select(project, extras, workspace)
        self.environment = self._find_environment(workspace, pixi, for_pixi)

        self.declared = [*self.selection.requirements(), *parse_requirements(settings.with_)]
        self.packages = self.environment.packages if self.environment else []
        lines = [*self.selection.lines(), *settings.with_]
        self.toolkit = toolkit_use(project, settings)
        self.image = ImageChoice(lines, pythons, settings, provider, self.toolkit)
        downloads = self.image.downloads_torch and not self.packages
        self.cpu_builds = checks.cpu_builds(self.selection, self.environment, downloads)
        # The requirements in `with` that take the place of those builds.
        self.replacements = [
            line
            for line in settings.with_
            if self.cpu_builds and set(names_in([line])) & set(frameworks.TORCH_FAMILY)
        ]

    def _find(self, name: str) -> Path | None:
        path = self.project.find_upward(name, self.root)
        return path if path and is_uploaded(path, self.root, self.settings) else None

    def _find_environment(
        self, workspace: Project | None, pixi: Pixi | None, for_pixi: list[str]
    ) -> Environment | None:
        given = self.settings.install
        if given is not None and not re.search(
            r"\b(uv run|(uv|poetry|pdm|pipenv) (sync|install))\b", given
        ):
            return None
        locked = locked_environment(self.selection, workspace, self._find, self.root)
        if locked or given is not None:
            return locked
        return conda_environment(self.selection, pixi, for_pixi, self._find)

    def frameworks_used(self) -> list[str]:
        project = self.project
        locked = parse_requirements(package.name for package in self.packages)
        optional = [line for lines in project.extras.values() for line in lines]
        mentioned = parse_requirements([*optional, *project.setup_py.strings()])
        used = (
            frameworks.frameworks_in(self.declared)
            or frameworks.frameworks_in(list(locked))[:1]
            or frameworks.frameworks_in(list(mentioned))[:1]
        )
        # Many projects use Numba on the CPU only, so it does not count beside another framework.
        return [name for name in used if name != "numba" or len(used) == 1]

    def add_install(self, recipe: Recipe) -> None:
        selection, environment, provider = self.selection, self.environment, self.provider
        if self.cpu_builds and not self.replacements and self.settings.check in (None, "auto"):
            checks.refuse_cpu_torch(self.cpu_builds, environment)
        recipe.notices += checks.check_local_paths(selection, environment, self.root, self.settings)
        recipe.notices += checks.check_lock(selection, environment) if environment else ()
        recipe.notices += self._unused_files()

        added = [line for line in self.settings.with_ if line not in self.replacements]
        added += self._cuda_builds(recipe)
        before, after = self._cmake_settings(recipe), []
        if self.replacements:
            after = install.replacement_commands(self.replacements, environment)
            if environment and not self.toolkit.builds_against_torch:
                environment = install.leaving_out(self.replacements, environment)
        sources = selection.describe()
        if environment:
            commands = install.environment_commands(environment, selection, added)
            sources.insert(0, environment.file.name)
            recipe.environment = environment
            if environment.is_conda:
                recipe.interpreter = Interpreter(None, (), f"that of {environment.file.name}")
        else:
            commands = install.pip_commands(selection, added)
            recipe.keep_torch = (
                provider.traits.billed and self.image.is_sure_of_torch and not self.cpu_builds
            )
            # On a reused machine, uv would not see the packages that our environment inherits.
            if commands and provider.traits.fresh:
                with_uv = install.pip_commands(selection, added, install.UV_PIP)
                recipe.uv_install = " && ".join([*before, *with_uv, *after])
        recipe.install = " && ".join([*before, *commands, *after])
        described = ", ".join(dict.fromkeys(sources)) or "no project file was found"
        recipe.install_origin = f"detected: {described}"

    def _cuda_builds(self, recipe: Recipe) -> list[str]:
        # conda's solver picks the CUDA builds by itself, from the machine's driver.
        if self.project.name in _FRAMEWORK_PROJECTS or (
            self.environment and self.environment.is_conda
        ):
            return []
        major = max(12, int(self.settings.cuda or recipe.workload.cuda or 12))
        locked = parse_requirements(package.name for package in self.packages)
        return frameworks.cuda_builds(recipe.frameworks_used, [*self.declared, *locked], major)

    def _cmake_settings(self, recipe: Recipe) -> list[str]:
        settings = self.settings
        options = " ".join(cmake.cuda_options(self.project, f"{settings.build} {settings.env}"))
        if options and cmake.reads_cmake_args(self.project):
            # Options that the user has put in that variable come later, and so win.
            return [f'export CMAKE_ARGS="{options} $CMAKE_ARGS"']
        if options and not settings.build:
            recipe.notices.append(
                f"CMakeLists.txt builds for the CPU unless it is given {options}. Pass that in "
                f"`install`, or set build = 'cmake -B build {options} && cmake --build build'."
            )
        return []

    def _unused_files(self) -> Iterator[str]:
        """Says why versions on the machines may differ from those here."""
        if self.environment and self.environment.file.name != "pyproject.toml":
            return
        for name in _LOCK_FILES:
            if self._find(name):
                yield f"{name} does not cover this project, so the install does not use it."
            elif self.project.find_upward(name, self.root):
                yield (
                    f"{name} is ignored by git or in `exclude`, so versions may differ from yours. "
                    "To install from it, name it in `include`."
                )
        if not self.environment and {"sources", "index"} & set(self.project.tool("uv")):
            yield "Without a uv.lock, the install does not use [tool.uv]'s indexes. Run `uv lock`."
        if not self.environment and self.project.tool("poetry").get("source"):
            yield "Without a lock, the install does not use Poetry's sources. Run `poetry lock`."
        for name in unused_conda_files(self._find)[:1]:
            create = f"micromamba create -y -p ./.venv -f {name}"
            how = "run `pixi lock`" if name == "pixi.toml" else f"begin `install` with `{create}`"
            yield f"{name} is not used, since pip's files list the dependencies. To use it, {how}."


def prepare_for_project_here(provider: Provider) -> None:
    """For a command outside pytest: search for the same offers as a run in this folder."""
    here = Path.cwd().resolve()
    root = Path(git(here, "rev-parse", "--show-toplevel") or here)
    recipe = make_recipe(nearest_project(here, root), root, provider.settings, provider)
    provider.prepare(recipe.workload)


def _given_install(settings: Settings) -> str:
    if not settings.with_:
        return settings.install or ""
    # The line break keeps a comment or `&` at the command's end from swallowing the rest.
    commands = [f"( {settings.install}\n)"] if settings.install else []
    commands.append(f"{install.PIP} {shlex.join(settings.with_)}")
    return " && ".join(commands)
