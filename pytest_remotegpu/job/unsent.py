"""What plain pytest would use here and the machines will not get: ignored tests and their data.

A run that silently lacks tests could be green where plain pytest is red, so it is refused. What the
user has put in `exclude` is their choice, and is not reported as missing.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from ..errors import UsageError
from ..project.syntax import nodes_of, sources_of, strings_in
from ..project.worktree import WorkTree, folders_of, is_environment, patterns
from ..settings import Settings
from ..text import abbreviate
from .arguments import relative
from .layout import Layout
from .request import Request

_LARGEST_SOURCE = 2 << 20
_MOST_FILES, _MOST_FILES_PER_FOLDER = 10_000, 500
# What tools and builds leave behind. Machines make their own.
_BYPRODUCT = re.compile(
    r"\..*|build|dist|node_modules|htmlcov|.*\.(egg-info|py[cod]|so|dylib|dll|o|log)|.*~"
)
_LISTS_A_FOLDER = ("glob", "iglob", "rglob", "iterdir", "listdir", "scandir", "walk")
_LINE_WITH_A_PATH = re.compile(rb"^.*(?:[Pp]ath|open\(|glob|load|read_|dir|/).*$", re.MULTILINE)
_SHORT_STRING = re.compile(rb"""["']([\w./*?-]{1,200})["']""")


def read_source(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_LARGEST_SOURCE)
    return b""


def sources_of_tests(request: Request, layout: Layout) -> list[Path]:
    """The listed files that can hold tests, each conftest.py and `__init__.py`, and the config."""
    python_files = [os.path.basename(pattern) for pattern in request.options.test_patterns]
    named = {os.path.basename(arg.partition("::")[0]) for arg in request.arguments.positional}
    tests = [
        path
        for path in (Path(os.path.normpath(layout.rootdir / name)) for name in request.files)
        if not layout.is_output(relative(path, layout.root))
        # The others are listed for their doctests.
        if path.name in named
        or any(fnmatchcase(path.name, pattern) for pattern in python_files)
        or b">>>" in read_source(path)
    ]
    parents = {test.parent for test in tests}
    folders = {
        f for each in parents for f in (each, *each.parents) if f.is_relative_to(layout.root)
    }
    support = (
        folder / name for folder in sorted(folders) for name in ("conftest.py", "__init__.py")
    )
    ini = [request.inipath.parent.resolve() / request.inipath.name] if request.inipath else []
    ini = [path for path in ini if path.is_relative_to(layout.root)]
    return list(dict.fromkeys([*tests, *filter(Path.is_file, [*support, *ini])]))


def _strings_behind_parameters(source: bytes) -> list[str]:
    """The strings in code that makes test cases from the listing of a folder."""
    if not any(f"{name}(".encode() in source for name in _LISTS_A_FOLDER):
        return []
    module = nodes_of(source)
    found = []
    for node in module:
        is_mark = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "parametrize"
        if is_mark or (isinstance(node, ast.keyword) and node.arg == "params"):
            found.append(node)
    nodes = list(sources_of(found, module)) if found else []
    names = {getattr(node, "attr", getattr(node, "id", None)) for node in nodes}
    recursive = ["**"] if names & {"rglob", "walk"} else []
    return [*strings_in(nodes), *recursive] if names.intersection(_LISTS_A_FOLDER) else []


def _strings_near_paths(source: bytes) -> list[str]:
    lines = b"\n".join(_LINE_WITH_A_PATH.findall(source))
    return [found.decode() for found in _SHORT_STRING.findall(lines)]


class Unsent:
    def __init__(
        self, layout: Layout, settings: Settings, sent: Collection[str], tree: WorkTree | None
    ) -> None:
        """`tree` is None on the logs link."""
        self._layout, self._root, self._tree = layout, layout.root, tree
        self._sent, self._folders = set(sent), folders_of(sent)
        self._exclude = patterns(settings.exclude, "`exclude`")

    def _name(self, path: Path) -> str:
        if not path.is_relative_to(self._root):
            return str(path)
        return "/".join(path.relative_to(self._root).parts)

    def _is_excluded(self, path: Path) -> bool:
        name = self._name(path) + ("/" if path.is_dir() else "")
        return path.is_relative_to(self._root) and self._exclude.match_file(name)

    def cause(self, path: Path) -> str | None:
        """Why the machines lack something that is here: the file, folder or link that is not sent.

        It is relative to the root, or absolute if a link leads outside.
        """
        is_link = (each for each in (*reversed(path.parents), path) if each.is_symlink())
        links = [
            each.parent.resolve() / each.name for each in is_link if each.is_relative_to(self._root)
        ]
        for each in (*links, path.resolve()):
            name = self._name(each)
            if not each.is_relative_to(self._root):
                return str(links[-1].resolve() if links else each)
            if name not in self._sent and name not in self._folders:
                while (parent := name.rpartition("/")[0]) not in self._folders:
                    name = parent
                is_folder = (self._root / name).is_dir() and not (self._root / name).is_symlink()
                return name + ("/" if is_folder else "")
        return None

    def remedy(self, causes: Sequence[str]) -> str:
        if outside := [cause for cause in causes if os.path.isabs(cause)]:
            return f"set `root` to a folder that holds {abbreviate(outside)} too"
        listed = ", ".join(f'"{cause}"' for cause in causes[:10])
        live_link = "" if self._tree else "use a live link, and "
        return f"{live_link}add include = [{listed}] to [tool.remotegpu]"

    def _refuse(self, fact: str, causes: Sequence[str]) -> None:
        raise UsageError(
            f"{fact} To send them, {self.remedy(causes)}. "
            "To run without them, name them in `exclude`."
        )

    def check(self, sources: Sequence[Path]) -> Iterator[str]:
        """Raises if tests would be lost without a trace. Yields warnings."""
        doubtful = (p for p in sources if self._name(p) not in self._sent or p.is_symlink())
        missing = {path: cause for path in doubtful if (cause := self.cause(path))}
        chosen = [p for p in missing if self._is_excluded(p) or self._is_excluded(p.resolve())]
        if lost := {path: cause for path, cause in missing.items() if path not in chosen}:
            names = abbreviate([self._name(path) for path in lost])
            self._refuse(
                "Plain pytest would run files that the machines would not get, since git "
                f"ignores them or they lie outside `root`: {names}.",
                sorted(set(lost.values())),
            )
        if chosen:
            names = abbreviate([self._name(path) for path in chosen])
            yield f"These test files are in `exclude`, and will not run: {names}."

        mentioned: dict[Path, None] = {}
        for path in sources if self._data else ():
            source = read_source(path) if path not in missing else b""
            if files := self._matching(path, _strings_behind_parameters(source)):
                self._refuse(
                    f"{self._name(path)} makes its test cases from files that git ignores, so the "
                    f"machines would run fewer: {abbreviate([*map(self._name, files)])}.",
                    self._patterns_for(files),
                )
            mentioned.update(dict.fromkeys(self._matching(path, _strings_near_paths(source))))
        if mentioned:
            yield (
                "The tests mention files that git ignores, which the machines do not get: "
                f"{abbreviate([*map(self._name, mentioned)])}. If they need them, "
                f"{self.remedy(self._patterns_for(mentioned))}. If not, name them in `exclude`."
            )

    def _patterns_for(self, files: Iterable[Path]) -> list[str]:
        """For `include`: an ignored folder, or the files of one type in a folder."""
        causes = list(dict.fromkeys(filter(None, map(self.cause, files))))
        by_type = [re.sub(r"[^/]+(\.\w+)$", r"*\1", cause) for cause in causes]
        counts = Counter(by_type)
        pairs = zip(causes, by_type, strict=True)
        return sorted({pattern if counts[pattern] > 1 else cause for cause, pattern in pairs})

    @cached_property
    def _data(self) -> list[Path]:
        """The files that are here and not sent. Of a large folder, only the first."""
        entries = (
            path for name in sorted(self._folders) for path in self._entries(self._root / name)
        )
        files = (itertools.islice(self._files_in(path), _MOST_FILES_PER_FOLDER) for path in entries)
        found = list(itertools.islice(itertools.chain.from_iterable(files), _MOST_FILES))
        # Tests may know them by the name of a link.
        by_folder: dict[Path, list[Path]] = {}
        for path in found:
            for each in (path, *path.parents):
                by_folder.setdefault(each, []).append(path)
        linked = []
        for link in (
            self._root / name for name in (self._tree.links_to_inside if self._tree else ())
        ):
            target = Path(os.path.realpath(link))
            linked += [link / p.relative_to(target) for p in by_folder.get(target, ())]
        return found + linked

    def _entries(self, folder: Path) -> Iterator[Path]:
        with contextlib.suppress(OSError):
            prefix = f"{self._name(folder)}/".lstrip("/")
            for name in sorted(os.listdir(folder)):
                is_sent = prefix + name in self._sent or prefix + name in self._folders
                if is_sent or _BYPRODUCT.fullmatch(name):
                    continue
                path = folder / name
                if not (
                    self._layout.is_output(prefix + name)
                    or self._is_excluded(path)
                    or is_environment(path)
                ):
                    yield path

    def _files_in(self, path: Path) -> Iterator[Path]:
        if path.is_symlink() or not path.is_dir():
            yield path
        else:
            for entry in self._entries(path):
                yield from self._files_in(entry)

    @cached_property
    def _data_by_part(self) -> dict[str, list[Path]]:
        """By the name of the file, and of each folder on its path."""
        found: dict[str, list[Path]] = {}
        for path in self._data:
            for part in set(path.relative_to(self._root).parts):
                found.setdefault(part, []).append(path)
        return found

    def _matching(self, source: Path, strings: Iterable[str]) -> list[Path]:
        """The unsent files that some strings in a source file name, or match as a glob."""
        parts = {part for text in strings for part in text.split("/")} - {"", ".", ".."}
        globs = [part for part in parts if "*" in part and part.strip("*")]
        globs += [f"*{part}" for part in parts if re.fullmatch(r"\.\w+", part)]
        # A name on the way to the source itself, such as `tests`, says nothing.
        named = parts.difference(Path(self._name(source)).parts)
        found = [path for part in sorted(named) for path in self._data_by_part.get(part, ())]
        folder = source.parent
        if globs and not any(
            os.path.isdir(top / part) for part in named for top in (folder, self._root)
        ):
            found += [
                p
                for p in self._data
                if p.parent == folder or ("**" in parts and folder in p.parents)
            ]
        return [
            path
            for path in dict.fromkeys(found)
            if path.name in parts
            or not globs
            or any(fnmatchcase(path.name, glob) for glob in globs)
        ]
