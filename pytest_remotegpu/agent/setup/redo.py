"""Decides how much of a kept machine's set-up must be done again."""

from __future__ import annotations

import dataclasses
import enum
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...protocol.spec import Job
from . import inputs, packages
from .changes import Stamps, is_same


class Redo(enum.IntEnum):
    """Each includes the ones before it."""

    NOTHING = 0  # `build` runs on top of its earlier output.
    BUILD = 1  # Its output is deleted first.
    INSTALL = 2  # The project's folder is replaced, but for its environments.
    PACKAGES = 3  # The environments go too, and the image's packages are put back.


@dataclasses.dataclass
class Step:
    """What `install` or `build` has done since it last started from clean."""

    read: list[str] = dataclasses.field(default_factory=list)
    # What it has created, changed or deleted in the project's folder.
    written: list[str] = dataclasses.field(default_factory=list)
    has_changed_packages: bool = False


@dataclasses.dataclass
class Record:
    """The machine as its set-up has left it."""

    sent: list[str] = dataclasses.field(default_factory=list)
    stamps: Stamps = dataclasses.field(default_factory=dict)
    recipe: list[object] = dataclasses.field(default_factory=list)
    warning_filters: list[str] = dataclasses.field(default_factory=list)
    package_folders: list[str] = dataclasses.field(default_factory=list)
    # None until an install has come to its end, whether it has succeeded or failed.
    listing: packages.Listing | None = None
    is_installed: bool = False
    install: Step = dataclasses.field(default_factory=Step)
    build: Step = dataclasses.field(default_factory=Step)

    @property
    def can_undo_build(self) -> bool:
        """Not if it has changed the install's output, of which there is no copy."""
        return set(self.build.written).isdisjoint(self.install.written)


def _because_of(redo: Redo, names: Iterable[str]) -> list[tuple[Redo, str]]:
    return [(redo, f"{name} has changed") for name in sorted(names)[:1]]


class Review:
    """Compares this run's project and settings with the record."""

    def __init__(self, job: Job, record: Record, pristine: Path, sent: set[str]) -> None:
        self.job, self.record, self.pristine = job, record, pristine
        self.root = Path(job["root"])
        self.had, self.sent = set(record.sent), sent
        self.install_scripts, self.build_scripts = (
            inputs.scripts_of(command, job, pristine, self.had | sent)
            for command in (job["install"], job["build"])
        )
        self.recipe = inputs.recipe_of(job, pristine, self.install_scripts | self.build_scripts)

    def decide(self, edited: set[str], stale: set[str]) -> tuple[Redo, str]:
        """`edited` is what the user has changed. `stale` adds what tests have."""
        return next(self._reasons(edited, stale), (Redo.NOTHING, ""))

    def _reasons(self, edited: set[str], stale: set[str]) -> Iterator[tuple[Redo, str]]:
        """The most costly first."""
        job, record = self.job, self.record
        install, build = record.install, record.build
        added, added_or_gone = self.sent - self.had, self.sent ^ self.had
        native = set(filter(inputs.NATIVE.search, edited))
        copied = self._in_installed_copy(edited)

        yield from _because_of(Redo.PACKAGES, filter(inputs.LISTS_PACKAGES.search, edited))
        if self.recipe != record.recipe:
            yield Redo.PACKAGES, "the settings of the install or the build have changed"
        if record.listing is None:
            yield Redo.PACKAGES, "the last install was cut short"
        if record.listing != packages.list_packages(record.package_folders):
            yield Redo.PACKAGES, "its packages were changed after the install"
        # Any other script or table of the install may list packages too.
        causes = edited.intersection(install.read) - {n for n in copied if n.endswith(".py")}
        causes |= (edited & self.install_scripts) | inputs.like_those_read(added, install.read)
        if build.has_changed_packages:
            causes |= edited & self.build_scripts
        yield from _because_of(Redo.PACKAGES, causes - native)

        if not record.is_installed:
            yield Redo.INSTALL, "the last install did not succeed"
        causes = native | copied | stale.intersection(install.written)
        causes.update(filter(self._has_binary, edited))
        if job["install"]:
            causes |= inputs.top_packages(added_or_gone, self.had | self.sent)
        yield from _because_of(Redo.INSTALL, causes)

        if job["build"]:
            causes = edited & {*self.build_scripts, *build.read}
            causes |= inputs.like_those_read(added, build.read)
            causes |= inputs.data_outside_tests(added_or_gone) | stale.intersection(build.written)
            # A build that edits a file of the project would edit it a second time.
            rewritten = self.sent.intersection(build.written)
            causes |= {n for n in rewritten if not is_same(self.root / n, self.pristine / n)}
            yield from _because_of(Redo.BUILD if record.can_undo_build else Redo.INSTALL, causes)

    def _has_binary(self, name: str) -> bool:
        """Cython and mypyc compile modules, and Python then prefers the binary."""
        module = glob.escape(os.path.join(self.root, name[:-3]))
        return name.endswith(".py") and bool(glob.glob(module + ".*so"))

    def _in_installed_copy(self, edited: set[str]) -> set[str]:
        """Unless the install is editable, these would be tested in their old form."""
        copies = [*packages.copies_of(self.root, self.record.listing or {})]
        if not (
            copies or re.search(r"setup\.py +install|\.whl|--target", self.job["install"] or "")
        ):
            return set()
        folders = {name for info in copies for name in packages.folder_names_of(info)}
        return {
            n for n in edited if not inputs.TEST_FILE.search(n) or Path(n).parent.name in folders
        }
