"""Brings the files that tests have created, changed or deleted into the working tree.

Nothing in the tree is touched until the run is over, since only then is it known whether the
machines agree. Until then their files wait in a temporary folder, under names of our own.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..core.model import Variant
from ..core.outputs import Origin
from ..core.records import Change, Changes, FilePart
from ..project.git import git
from ..project.worktree import WorkTree, not_ignored, rules_of
from ..protocol.files import digest_of, matches
from .artifacts import Artifacts

# So that pytest does not collect a test file that was put aside, and nothing else acts on one.
ASIDE_SUFFIX = ".remote"
# syrupy leaves these for pytest-xdist's controller to remove.
_LOCK_FILE = re.compile(r"__snapshots__/.*\.[^/]*\.lock$")
# Windows drops trailing dots and spaces, has short names, and names streams after a colon.
_GIT_FOLDER = re.compile(r"(\.git|git~\d+)[. ]*(:.*)?")
_NOT_ON_WINDOWS = re.compile(r'(?i)[<>:"|?*]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)(\.|/|$)')


@dataclass(frozen=True)
class Refused:
    name: str
    reason: str
    # Where the machines' versions are. There is none of a file that was deleted.
    copies: tuple[Path, ...]


@dataclass(frozen=True)
class SyncResult:
    """Names are relative to the root."""

    created: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    deleted: tuple[str, ...] = ()
    refused: tuple[Refused, ...] = ()
    # Changed on a machine and not ignored by git, but not named in `sync-back`.
    left_behind: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Version:
    """What one machine has made of a file."""

    origin: Origin
    # None if it was deleted, and empty if its content is not known.
    digest: str | None
    # Set if its content has arrived.
    staged: Path | None


def is_git_folder(part: str) -> bool:
    """In any spelling that some file system takes for it. HFS+ skips invisible characters."""
    visible = "".join(each for each in part if unicodedata.category(each) != "Cf")
    return bool(_GIT_FOLDER.fullmatch(unicodedata.normalize("NFKC", visible).casefold()))


def _is_allowed(name: str) -> bool:
    if "\\" in name or (os.name == "nt" and _NOT_ON_WINDOWS.search(name)):
        return False
    has_controls = any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
    return not has_controls and not any(map(is_git_folder, name.split("/")))


class SyncBack:
    """Create it before the tree is packed: an edit from then on is one that the machines lack."""

    def __init__(
        self, tree: WorkTree, patterns: Sequence[str], is_output: Callable[[str], bool]
    ) -> None:
        self._tree, self._is_output = tree, is_output
        self._rules = rules_of(patterns, "`sync-back`")
        self._uploaded = set(tree.files)
        self._original = {
            name: self._digest_here(name) for name in tree.files if matches(self._rules, name)
        }
        self._staging: Path | None = None
        # By machine and name.
        self._staged: dict[tuple[str, str], Path] = {}
        self._versions: defaultdict[str, dict[str, _Version]] = defaultdict(dict)

    def take(self, origin: Origin, record: FilePart | Changes) -> None:
        if isinstance(record, Changes):
            for change in record.files:
                self._versions[change.path][origin.name] = self._version(origin, change)
        elif matches(self._rules, record.path):
            try:
                self._stage(origin.name, record)
            except (OSError, ValueError):
                self._staged.pop((origin.name, record.path), None)

    def _version(self, origin: Origin, change: Change) -> _Version:
        staged = self._staged.pop((origin.name, change.path), None)
        if staged and change.kind == "sent":
            return _Version(origin, digest_of(staged), staged)
        return _Version(origin, None if change.kind == "deleted" else change.digest, None)

    def _stage(self, machine: str, part: FilePart) -> None:
        self._staging = self._staging or Path(tempfile.mkdtemp(prefix="remotegpu-"))
        if not part.offset:
            self._staged[machine, part.path] = self._staging / uuid.uuid4().hex
        if staged := self._staged.get((machine, part.path)):
            with staged.open("ab") as file:
                if file.tell() != part.offset:
                    raise ValueError("its parts are out of order")
                file.write(part.data)

    def close(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def finish(
        self, variants: Collection[Variant], is_complete: bool, aside: Artifacts
    ) -> SyncResult:
        """Each entry of a matrix has run all tests, so all must agree."""
        root = self._tree.root
        names = [
            name
            for name in sorted(self._versions)
            if not (self._is_output(name) or _LOCK_FILE.search(name))
        ]
        wanted = dict.fromkeys(name for name in names if matches(self._rules, name))
        done: defaultdict[str, list[str]] = defaultdict(list)
        refused = []
        for name in wanted:
            versions = self._new_versions(name, self._original.get(name))
            if not versions:
                continue
            try:
                reason = self._objection_to_place(name)
                if not reason and self._is_here_already(name, versions):
                    continue
                reason = reason or self._objection(name, versions, variants, is_complete)
                if not reason:
                    done[self._apply(name, versions[0].staged)].append(name)
                    continue
            except OSError as error:
                reason = f"it cannot be written ({error.strerror})"
            refused.append(Refused(name, reason, tuple(self._put_aside(name, versions, aside))))
        others = (n for n in names if n not in wanted and root / n not in aside.sources)
        return SyncResult(
            tuple(done["created"]),
            tuple(done["changed"]),
            tuple(done["deleted"]),
            tuple(refused),
            self._left_behind(others),
        )

    def _digest_here(self, name: str) -> str | None:
        """None if there is no such file, and a word if it is no plain file that can be read."""
        path = self._tree.root / name
        try:
            if not os.path.lexists(path):
                return None
            return digest_of(path) if path.is_file() and not path.is_symlink() else "special"
        except OSError:
            return "unreadable"

    def _new_versions(self, name: str, original: str | None) -> list[_Version]:
        """A file that a test has written with the content that it had is no change."""
        return [each for each in self._versions[name].values() if each.digest != original]

    def _is_here_already(self, name: str, versions: Iterable[_Version]) -> bool:
        return {each.digest for each in versions} == {self._digest_here(name)}

    @cached_property
    def _git_folders(self) -> list[str]:
        """A repository's own folder may have another name than `.git`."""
        root = self._tree.root
        found = git(root, "rev-parse", "--git-dir", "--git-common-dir") or ""
        return [os.path.realpath(root / line).casefold() for line in found.splitlines()]

    def _objection_to_place(self, name: str) -> str:
        path = self._tree.root / name
        is_gits = any(map(Path(str(path).casefold()).is_relative_to, self._git_folders))
        if is_gits or not _is_allowed(name):
            return "no file may come back under this name"
        if Path(os.path.realpath(path)) != path or path.is_symlink():
            return "its path leads through a link"
        return ""

    def _objection(
        self,
        name: str,
        versions: Sequence[_Version],
        variants: Collection[Variant],
        is_complete: bool,
    ) -> str:
        here = self._digest_here(name)
        if any(each.digest is not None and not each.staged for each in versions):
            return "it did not arrive; a machine sends at most 1 GB"
        if len({each.digest for each in versions}) > 1:
            return "the machines disagree on it"
        if {each.origin.variant for each in versions} != set(variants):
            return "only some entries of the matrix have changed it"
        if here is not None and name not in self._uploaded:
            return "yours was not uploaded, so the tests have not seen it"
        if here != self._original.get(name) or here in ("special", "unreadable"):
            return "it has changed here since the run began"
        return "" if is_complete else "the run was cut short"

    def _apply(self, name: str, staged: Path | None) -> str:
        path = self._tree.root / name
        if not staged:
            path.unlink()
            return "deleted"
        existed = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            shutil.copyfile(staged, draft)
            if existed:
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return "changed" if existed else "created"

    def _put_aside(
        self, name: str, versions: Iterable[_Version], aside: Artifacts
    ) -> Iterator[Path]:
        for version in versions if _is_allowed(name) else ():
            if version.staged:
                try:
                    target = aside.place(version.origin.name, name + ASIDE_SUFFIX)
                    yield Path(shutil.copyfile(version.staged, target))
                except (OSError, ValueError):
                    continue

    def _left_behind(self, names: Iterable[str]) -> tuple[str, ...]:
        def differs(name: str) -> bool:
            here = self._digest_here(name) if name in self._uploaded else None
            return bool(self._new_versions(name, here))

        return tuple(filter(differs, not_ignored(self._tree, list(filter(_is_allowed, names)))))
