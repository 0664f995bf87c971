"""Where things are: the folder that the machines get, and pytest's place in it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from ..confinement import is_outside
from ..engine.artifacts import ARTIFACTS_FOLDER
from ..errors import UsageError
from ..project.git import git
from ..settings import Settings
from .arguments import relative, relocate
from .request import Request

_CACHES = {"__pycache__", ".pytest_cache", ".hypothesis", ARTIFACTS_FOLDER}


def _as_on_disk(here: Path, path: Path) -> Path:
    """The path with each part in its true case, which macOS and Windows do not insist on."""
    found = Path()
    for part in path.parts:
        names = []
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(here / found) if name.lower() == part.lower()]
        found /= names[0] if names and part not in names else part
    return found


def refuse_missing_paths(request: Request, in_place: bool) -> None:
    """Possible only where no argument may be the value of an unknown option."""
    here, arguments = request.here, request.arguments
    if request.options.pyargs or any("=" not in option for option in arguments.unknown):
        return
    for arg in arguments.positional:
        path = Path(arg.partition("::")[0])
        if not os.path.exists(here / path):
            raise UsageError(f"file or directory not found: {arg}")
        if not in_place and (right := _as_on_disk(here, path)).parts != path.parts:
            raise UsageError(f"Case matters in a path on the machines. For {path}, write {right}")


class Layout:
    def __init__(self, request: Request, settings: Settings, in_place: bool) -> None:
        arguments = request.arguments
        self.here = request.here.resolve()
        self.rootdir = request.rootdir.resolve()
        self.root = self._find_root(settings.root)
        self._positional = arguments.positional
        written = (request.options.junit_path, settings.report, settings.baseline)
        self._outputs: set[str] = set()
        self.add_outputs(self.here / name for name in written if name)

        # The machines must come to the same rootdir and config file as we have.
        self.location_args = [f"--rootdir={relative(self.rootdir, self.here)}"]
        if request.inipath and request.inipath.is_file() and not is_outside(request.inipath):
            inipath = request.inipath.parent.resolve() / request.inipath.name
            self.location_args += ["-c", relative(inipath, self.here)]
        if in_place:
            self.args = arguments.forwarded
            return
        for what, path in (("pytest's rootdir", self.rootdir), ("the current folder", self.here)):
            if not path.is_relative_to(self.root):
                raise UsageError(
                    f"The machines get only {self.root}, and {what}, {path}, is outside it. "
                    "Run pytest from inside the project, or change `root`."
                )
        self.args = relocate(arguments.forwarded, arguments.positional, self.root, self.here)

    def _find_root(self, given: str | None) -> Path:
        if given:
            root = Path(given).expanduser().resolve()
            if not root.is_dir():
                raise UsageError(f"`root` is not a folder: {root}")
            return root
        top = git(self.rootdir, "rev-parse", "--show-toplevel")
        ignored = top and git(self.rootdir, "check-ignore", "-q", ".") is not None
        return Path(top).resolve() if top and not ignored else self.rootdir

    def project_search_start(self) -> Path:
        """In a monorepo with one config at its top, the tests' paths tell the package."""
        paths = [(self.here / arg.partition("::")[0]).resolve() for arg in self._positional]
        inside = [path for path in paths if os.path.exists(path) and path.is_relative_to(self.root)]
        start = Path(os.path.commonpath(inside)) if inside else self.here
        # A project below the tests is one of their fixtures.
        names = start.relative_to(self.rootdir).parts if start.is_relative_to(self.rootdir) else ()
        above_tests = itertools.takewhile(lambda name: not name.startswith("test"), names)
        return self.rootdir.joinpath(*above_tests)

    def add_outputs(self, paths: Iterable[Path]) -> None:
        self._outputs.update(relative(path, self.root) for path in paths)

    def is_output(self, name: str) -> bool:
        """Whether a file, named from `root`, is what runs leave behind and not the user's work."""
        folder, _, last = name.rpartition("/")
        in_cache = not _CACHES.isdisjoint(name.split("/"))
        return in_cache or last == ".coverage" or name in self._outputs or folder in self._outputs
