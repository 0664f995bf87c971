"""The working tree for a live link: which files go, and packing them."""

from __future__ import annotations

import heapq
import json
import os
import re
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO

import pathspec

from ..errors import UsageError
from ..protocol.files import Rule
from ..settings import Settings, read_text
from .gaps import LARGEST_LFS_POINTER, is_lfs_pointer
from .git import git, run_git
from .repository import write_snapshot

_CREDENTIAL_PATTERNS = """
    .env .env.* *.env .envrc !.env.example !.env.sample !.env.template !.env.dist
    .netrc .pypirc .npmrc .git-credentials .ssh/ .aws/ .gnupg/ .kube/ **/.docker/config.json
    id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx *.ppk .vast_api_key vast_api_key vast_tfa_key
    kaggle.json credentials.json"""
_CREDENTIAL_NAMES = pathspec.GitIgnoreSpec.from_lines(_CREDENTIAL_PATTERNS.split())
_PRIVATE_KEY = re.compile(rb'(^|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY', re.MULTILINE)
_MAY_BE_KEYS = ("", ".pem", ".key", ".p8", ".json", ".txt", ".asc")
_LARGEST_KEY_FILE = 16_384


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


def is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta/history")


def _git_files(folder: Path) -> Iterator[str]:
    """What `git add` would add, within submodules and nested repositories too."""
    listing = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in dict.fromkeys(filter(None, (listing or "").split("\0"))):
        path = os.path.join(folder, name)
        if not os.path.isdir(path) or os.path.islink(path):
            yield name
        elif os.path.exists(os.path.join(path, ".git")):
            yield from (f"{name.rstrip('/')}/{inner}" for inner in _git_files(Path(path)))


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


def _is_credential(root: Path, name: str, status: os.stat_result) -> bool:
    if _CREDENTIAL_NAMES.match_file(name):
        return True
    small = stat.S_ISREG(status.st_mode) and 64 < status.st_size <= _LARGEST_KEY_FILE
    suspect = small and os.path.splitext(name)[1].lower() in _MAY_BE_KEYS
    return suspect and bool(_PRIVATE_KEY.search((root / name).read_bytes()))


def find_work_tree(settings: Settings, root: Path, is_output: Callable[[Path], bool]) -> WorkTree:
    include = patterns(settings.include, "`include`")
    exclude = patterns(settings.exclude, "`exclude`")
    tree, limit = WorkTree(root), settings.max_upload * 1e9
    sizes: list[tuple[int, str]] = []

    def is_named(name: str) -> bool:
        """A pattern for a whole folder, or for everything, does not name the files in it."""
        endings = [pattern.rpartition("/")[2] for pattern in settings.include]
        return any(each.strip("*") and fnmatch(os.path.basename(name), each) for each in endings)

    try:
        names = list(_git_files(root) if _is_in_git(root) else _walk(root, True))
        environments = tuple(name[:-10] for name in names if name.endswith("/pyvenv.cfg"))
        forced = set(include.match_files(_walk(root, False))) if settings.include else set()
        for name in dict.fromkeys([*names, *sorted(forced)]):
            if exclude.match_file(name) or not os.path.lexists(root / name):
                continue
            status = os.lstat(root / name)
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                continue
            if name not in forced and (name.startswith(environments) or is_output(root / name)):
                continue
            if _is_credential(root, name, status) and not (name in forced and is_named(name)):
                tree.credentials_left_out.append(name)
                continue
            pointer_sized = 100 < status.st_size < LARGEST_LFS_POINTER
            if pointer_sized and stat.S_ISREG(status.st_mode) and is_lfs_pointer(root / name):
                tree.lfs_pointers.append(name)
            if stat.S_ISLNK(status.st_mode):
                is_inside = Path(os.path.realpath(root / name)).is_relative_to(root)
                (tree.links_to_inside if is_inside else tree.links_to_outside).append(name)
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


def pack(tree: WorkTree, target: Path, keys: Sequence[str], warn: Callable[[str], None]) -> Path:
    """Write the archive, one file at a time. A file that holds an account key stays out."""
    needles = [key.encode() for key in keys]
    with tarfile.open(target, "w:gz", compresslevel=1) as archive:
        for name in tree.files:
            path = tree.root / name
            status = os.lstat(path)
            # Built by hand, so that the owner's name is not sent and hard links become plain files.
            member = tarfile.TarInfo(name)
            member.mode, member.mtime = stat.S_IMODE(status.st_mode) & 0o777, int(status.st_mtime)
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, _link_target(path, tree.root)
                archive.addfile(member)
            else:
                with path.open("rb") as file:
                    if _holds_any(file, needles):
                        warn(f"{name} holds the account key, and was not uploaded.")
                    else:
                        member.size = status.st_size
                        file.seek(0)
                        archive.addfile(member, file)
            archive.members.clear()  # type: ignore[attr-defined]
        for index, prefix in enumerate(tree.repositories):
            scratch = target.with_suffix(".git")
            if snapshot := _snapshot(tree, prefix, scratch, needles, warn):
                _add_file(archive, scratch, f".git/{index}.pack")
                scratch.write_text(json.dumps({**snapshot, "folder": prefix}))
                _add_file(archive, scratch, f".git/{index}.json")
            scratch.unlink(missing_ok=True)
    return target


def _snapshot(
    tree: WorkTree, prefix: str, target: Path, keys: Sequence[bytes], warn: Callable[[str], None]
) -> dict[str, Any] | None:
    def may_send(name: str) -> bool:
        return tree.may_send(prefix + name)

    folder, needles = tree.root / prefix, [re.escape(key) for key in keys]
    if prefix in tree.with_history:
        secret = re.compile(b"|".join(needles) or b"(?!)")
        if snapshot := write_snapshot(folder, target, may_send, secret, whole_history=True):
            return snapshot
        warn(
            f"The history in {prefix}.git is incomplete or holds the account key, and was not sent."
        )
    secret = re.compile(b"|".join([*needles, _PRIVATE_KEY.pattern]), re.MULTILINE)
    return write_snapshot(folder, target, may_send, secret, whole_history=False)


def _add_file(archive: tarfile.TarFile, path: Path, name: str) -> None:
    member = tarfile.TarInfo(name)
    member.size = path.stat().st_size
    with path.open("rb") as file:
        archive.addfile(member, file)


def _holds_any(file: BinaryIO, needles: Sequence[bytes]) -> bool:
    window = b""
    while needles and (chunk := file.read(1 << 20)):
        window = window[-max(map(len, needles)) :] + chunk
        if any(needle in window for needle in needles):
            return True
    return False


def _link_target(link: Path, root: Path) -> str:
    target = os.readlink(link)
    inside = os.path.isabs(target) and Path(target).is_relative_to(root)
    return os.path.relpath(target, link.parent) if inside else target
