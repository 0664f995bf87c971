"""The working tree for a live link: which files go, and with which modes."""

from __future__ import annotations

import heapq
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pathspec

from ..errors import UsageError
from ..protocol.files import Rule
from ..settings import Settings, read_text
from .gaps import LARGEST_LFS_POINTER, LFS_POINTER, SUBMODULE_MODE
from .git import git, run_git

_CREDENTIAL_PATTERNS = """
    .env .env.* *.env .envrc !.env.example !.env.sample !.env.template !.env.dist
    .netrc .pypirc .npmrc .git-credentials .ssh/ .aws/ .gnupg/ .kube/ **/.docker/config.json
    id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx *.ppk .vast_api_key vast_api_key vast_tfa_key
    kaggle.json credentials.json"""
_CREDENTIAL_NAMES = pathspec.GitIgnoreSpec.from_lines(_CREDENTIAL_PATTERNS.split())
# A path can match only if it holds a pattern's longest fixed part, which is far quicker to find.
_CREDENTIAL_PARTS = re.compile(
    "|".join(re.escape(max(re.split("[!*/]", p), key=len)) for p in _CREDENTIAL_PATTERNS.split())
)
PRIVATE_KEY = re.compile(rb'(^|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY', re.MULTILINE)
_MAY_BE_KEYS = ("", ".pem", ".key", ".p8", ".json", ".txt", ".asc")
_LARGEST_KEY_FILE = 16_384
# A mode in git's index, and the setting that is false where the file system can't keep it.
_KEPT_IF = {"100755": "core.fileMode", "120000": "core.symlinks"}
_SCRIPT_WITH_CRLF = re.compile(rb"#![^\n]*\r\n")
# Windows lets everyone write to every file.
_PERMISSIONS = 0o755 if sys.platform == "win32" else 0o777


@dataclass
class WorkTree:
    root: Path
    # Relative to the root, with forward slashes.
    files: list[str] = field(default_factory=list)
    size: int = 0
    credentials_left_out: list[str] = field(default_factory=list)
    lfs_pointers: list[str] = field(default_factory=list)
    links_to_inside: list[str] = field(default_factory=list)
    links_to_outside: list[str] = field(default_factory=list)
    # The folders that are git repositories, as prefixes of `files`.
    repositories: list[str] = field(default_factory=list)
    # Those of them whose `.git` is in `include`, so that all of their history goes.
    with_history: list[str] = field(default_factory=list)
    # Whether a file's committed content may go with its repository.
    may_send: Callable[[str], bool] = lambda name: False
    # The executable files and the links, by git's index, where the file system can't show them.
    modes: dict[str, int] = field(default_factory=dict)
    scripts_with_crlf: list[str] = field(default_factory=list)

    def mode_of(self, name: str, status: os.stat_result) -> int:
        """The `st_mode` that a file has on the machines."""
        return self.modes.get(name) or stat.S_IFMT(status.st_mode) | status.st_mode & _PERMISSIONS


def is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta/history")


def _git_files(folder: Path, modes: dict[str, int], prefix: str = "") -> Iterator[str]:
    """What `git add` would add, within submodules and nested repositories too.

    Adds to `modes` what git says that this file system does not keep, as on Windows.
    """
    unkept = [mode for mode, key in _KEPT_IF.items() if git(folder, "config", key) == "false"]
    listing = git(folder, "ls-files", "-z", "--stage", "--others", "--exclude-standard", "-t")
    for line in filter(None, (listing or "").split("\0")):
        # Either `? NAME` for a file that is not tracked, or `H MODE OBJECT STAGE<tab>NAME`.
        mode, name = ("", line[2:]) if line[0] == "?" else (line[2:8], line.partition("\t")[2])
        if mode in unkept:
            modes[prefix + name] = int(mode, 8)
        if mode != SUBMODULE_MODE and not name.endswith("/"):
            yield prefix + name
        elif os.path.exists(folder / name / ".git") and not os.path.islink(folder / name):
            yield from _git_files(folder / name, modes, f"{prefix}{name.rstrip('/')}/")
        else:
            yield prefix + name.rstrip("/")


def _walk(root: Path, heed_ignore_files: bool) -> Iterator[str]:
    def visit(prefix: str, rules: list[tuple[str, pathspec.GitIgnoreSpec]]) -> Iterator[str]:
        folder = root / prefix
        if heed_ignore_files and (folder / ".gitignore").is_file():
            lines = read_text(folder / ".gitignore").splitlines()
            rules = [(prefix, patterns(lines, str(folder / ".gitignore"))), *rules]
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = prefix + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")
            verdicts = (spec.check_file(name[len(base) :]).include for base, spec in rules)
            if entry.name == ".git" or next((v for v in verdicts if v is not None), False):
                continue
            if not name.endswith("/"):
                yield name
            elif not is_environment(Path(entry.path)):
                yield from visit(name, rules)

    return visit("", [])


def patterns(lines: Sequence[str], origin: str) -> pathspec.GitIgnoreSpec:
    try:
        return pathspec.GitIgnoreSpec.from_lines(line.removeprefix("./") for line in lines)
    except ValueError as error:
        raise UsageError(f"{origin} has a pattern that cannot be read: {error}") from None


def rules_of(lines: Sequence[str], origin: str) -> list[Rule]:
    """The patterns in a form that a machine can use."""
    parsed: Iterable[Any] = patterns(lines, origin).patterns
    return [(each.regex.pattern, each.include) for each in parsed if each.include is not None]


def not_ignored(tree: WorkTree, names: Sequence[str]) -> list[str]:
    """Those that git has or would add. They need not exist here."""
    by_repository: dict[str, list[str]] = {}
    for name in names:
        prefix = max(filter(name.startswith, ["", *tree.repositories]), key=len)
        by_repository.setdefault(prefix, []).append(name)
    ignored: set[str] = set()
    for prefix, inside in by_repository.items():
        folder = tree.root / prefix
        if _is_in_git(folder):
            # With `./`, a colon at the start of a name is no pathspec's magic.
            given = "".join(f"./{name.removeprefix(prefix)}\0" for name in inside)
            output = run_git(folder, "check-ignore", "-z", "--stdin", given=given)[1]
            ignored.update(prefix + name.removeprefix("./") for name in output.split("\0"))
        elif (path := folder / ".gitignore").is_file():
            ignored.update(patterns(read_text(path).splitlines(), str(path)).match_files(inside))
    return [name for name in names if name not in ignored]


def _is_in_git(folder: Path) -> bool:
    """git lists nothing in a folder that an outer repository ignores."""
    is_inside = git(folder, "rev-parse", "--git-dir")
    return bool(is_inside) and git(folder, "check-ignore", "-q", ".") is None


def is_uploaded(path: Path, root: Path, settings: Settings) -> bool:
    """Whether git's ignore rules, `include` and `exclude` let a file or folder in `root` go."""
    name = path.relative_to(root).as_posix() + ("/" if path.is_dir() else "")
    if patterns(settings.exclude, "`exclude`").match_file(name):
        return False
    if patterns(settings.include, "`include`").match_file(name):
        return True
    is_ignored = git(path.parent, "check-ignore", "-q", "--", path.name) is not None
    return not is_ignored or git(root, "check-ignore", "-q", ".") is not None


def _start_of(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(_LARGEST_KEY_FILE)


def _is_credential(path: str, name: str, status: os.stat_result) -> bool:
    if _CREDENTIAL_PARTS.search(name) and _CREDENTIAL_NAMES.match_file(name):
        return True
    small = stat.S_ISREG(status.st_mode) and 64 < status.st_size <= _LARGEST_KEY_FILE
    suspect = small and os.path.splitext(name)[1].lower() in _MAY_BE_KEYS
    content = _start_of(path) if suspect else b""
    return b"PRIVATE KEY" in content and bool(PRIVATE_KEY.search(content))


def _note_oddities(tree: WorkTree, path: str, name: str, status: os.stat_result) -> None:
    """What will not work on the machines as it looks here."""
    if stat.S_ISLNK(status.st_mode):
        is_inside = Path(os.path.realpath(path)).is_relative_to(tree.root)
        (tree.links_to_inside if is_inside else tree.links_to_outside).append(name)
    elif 100 < status.st_size < LARGEST_LFS_POINTER and _start_of(path).startswith(LFS_POINTER):
        tree.lfs_pointers.append(name)
    elif name.endswith((".sh", ".bash")):
        tree.scripts_with_crlf += [name] if b"\r\n" in _start_of(path) else []
    elif tree.mode_of(name, status) & stat.S_IXUSR and _SCRIPT_WITH_CRLF.match(_start_of(path)):
        tree.scripts_with_crlf.append(name)


def find_work_tree(settings: Settings, root: Path, is_output: Callable[[str], bool]) -> WorkTree:
    include = patterns(settings.include, "`include`")
    exclude = patterns(settings.exclude, "`exclude`")
    tree, limit = WorkTree(root), settings.max_upload * 1e9
    sizes: list[tuple[int, str]] = []
    # Paths are strings here, since a `Path` costs more to make than a small file does to read.
    top = f"{root}/"

    def is_named(name: str) -> bool:
        """A pattern for a whole folder, or for everything, does not name the files in it."""
        endings = [pattern.rpartition("/")[2] for pattern in settings.include]
        return any(each.strip("*") and fnmatch(os.path.basename(name), each) for each in endings)

    try:
        names = list(_git_files(root, tree.modes) if _is_in_git(root) else _walk(root, True))
        environments = tuple(name[:-10] for name in names if name.endswith("/pyvenv.cfg"))
        forced = set(include.match_files(_walk(root, False))) if settings.include else set()
        for name in dict.fromkeys([*names, *sorted(forced)]):
            if settings.exclude and exclude.match_file(name):
                continue
            path = top + name
            try:
                status = os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                continue
            if name not in forced and (name.startswith(environments) or is_output(name)):
                continue
            if _is_credential(path, name, status) and not (name in forced and is_named(name)):
                tree.credentials_left_out.append(name)
                continue
            _note_oddities(tree, path, name, status)
            tree.files.append(name)
            tree.size += status.st_size
            (heapq.heappush if len(sizes) < 5 else heapq.heappushpop)(sizes, (status.st_size, name))
    except OSError as error:
        raise UsageError(f"The working tree cannot be read: {error}. Use `exclude`.") from None
    _add_repositories(tree, include, exclude)
    for prefix in tree.with_history:
        size = int(git(root / prefix, "rev-list", "--objects", "--disk-usage", "--all") or 0)
        tree.size += size
        sizes.append((size, f"{prefix}.git"))
    if tree.size > limit:
        biggest = ", ".join(f"{name} ({megabytes(size)})" for size, name in sorted(sizes)[::-1])
        raise UsageError(
            f"The upload would be {megabytes(tree.size)}, and `max-upload` is {megabytes(limit)}. "
            f"The biggest files: {biggest}. Use `exclude`, or raise `max-upload`."
        )
    return tree


def folders_of(files: Iterable[str]) -> set[str]:
    """Every folder on the way to these files. The root is the empty string."""
    parents = {name.rpartition("/")[0] for name in files}
    return {"", *(each[: part.end()] for each in parents for part in re.finditer("[^/]+", each))}


def _add_repositories(
    tree: WorkTree, include: pathspec.GitIgnoreSpec, exclude: pathspec.GitIgnoreSpec
) -> None:
    for folder in sorted(folders_of(tree.files)):
        prefix = f"{folder}/".lstrip("/")
        name = f"{prefix}.git/HEAD"
        if os.path.exists(tree.root / prefix / ".git") and not exclude.match_file(name):
            tree.repositories.append(prefix)
            # A pattern for a whole folder, or for everything, does not ask for the history.
            if include.match_file(name) and not include.match_file(f"{prefix}.other/HEAD"):
                tree.with_history.append(prefix)
    sent = set(tree.files)

    def may_send(name: str) -> bool:
        is_withheld = exclude.match_file(name) or _CREDENTIAL_NAMES.match_file(name)
        return name in sent or not (is_withheld or os.path.lexists(tree.root / name))

    tree.may_send = may_send


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 100_000 else f"{size / 1e3:.1f} kB"
