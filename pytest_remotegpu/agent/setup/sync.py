"""Makes a kept machine's project what a fresh machine's would be.

A pristine copy holds the tree as it was sent. The `Record` says how the project's folder and the
Python packages looked when the set-up had finished, and what `install` and `build` each read and
wrote. Whatever differs from that at the next run was done by a test or a shell, and is undone.
`redo.py` decides which steps an edit, or damage to their output, makes necessary again.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.spec import Job
from . import inputs, packages, stale_caches
from .changes import Stamps, differences, folders_above, is_same, remove, scan
from .redo import Record, Redo, Review, Step
from .shell import SetupError
from .upload import unpack

if TYPE_CHECKING:
    from .prepare import Machine

# Held while the record is changed. The agent takes it for good before it kills a running step, so
# that what the step leaves is never recorded as finished.
RECORDING = threading.Lock()
# Set once the machine has this run's files, and a record of them.
RECEIVED = threading.Event()
# What the agent installs into, in its own folder.
_OWN_ENVIRONMENTS = ("venv", "venv-on-host", "tools")
_LOG = re.compile(r"(\b|_)log\b|Log\b|\.ninja_")
_WHAT_IS_REDONE = {
    Redo.BUILD: "Built from clean",
    Redo.INSTALL: "Installed again",
    Redo.PACKAGES: "Installed again with all packages",
}


def receive(job: Job, prepared: str) -> KeptProject | None:
    """Unpacks the upload. Returns None if the machine serves this run alone."""
    is_kept = os.path.exists(os.path.join(job["home"], "pristine"))
    if not (job["keep"] or is_kept or job["source"].get("partial")):
        unpack(job["home"], job["root"])
        return None
    with RECORDING:
        project = KeptProject(job, Path(prepared))
        project.update()
    RECEIVED.set()
    return project


class KeptProject:
    """It removes the file `prepared` if the project must be installed again."""

    def __init__(self, job: Job, prepared: Path) -> None:
        self.job, self.prepared = job, prepared
        self.home, self.root = Path(job["home"]), Path(job["root"])
        self.pristine, self.saved = self.home / "pristine", self.home / "synced"
        # For the run's header: what has been redone, and why.
        self.header: list[str] = []
        self.record = Record()
        if self.saved.exists():
            found = json.loads(self.saved.read_text())
            steps = {name: Step(**found[name]) for name in ("install", "build")}
            self.record = Record(**{**found, **steps})
            # If we fail on the way, nothing here can be relied on.
            self.saved.unlink()
        elif job["source"].get("partial"):
            raise SetupError(packages.REUSE, "It has lost the last run's files.", True)
        else:
            remove(self.pristine)

    def update(self) -> None:
        job, record = self.job, self.record
        sent, edited = self._update_pristine()
        review = Review(job, record, self.pristine, sent)
        folders = folders_above(sent)
        present = scan(job["root"], folders)
        disturbed = differences(record.stamps, present)
        stale = {name for name in disturbed if not _is_bytecode(name)}
        stale = _with_content(stale | edited | (folders ^ folders_above(record.sent)), present)
        redo, why = review.decide(edited, stale)
        if record.sent:
            stale_caches.delete_stale_kernels(job, stale, ["", *folders])
            if redo and (job["install"] or job["build"]):
                self.header.append(f"{_WHAT_IS_REDONE[redo]}, since {why}.")
        filters = stale_caches.warning_filters(job, self.pristine)
        if filters != record.warning_filters:
            stale.update(filter(_is_bytecode, present))
        record.sent, record.recipe, record.warning_filters = sorted(sent), review.recipe, filters

        if redo >= Redo.BUILD:
            stale.update(record.build.written)
            record.build = Step()
        if redo >= Redo.INSTALL:
            stale = present.keys() - self._undo_install(redo)
        # A fresh machine has nothing in pytest's cache.
        remove(self.home / "cache")
        self._replace(stale, present)
        self._save(self._scan())

    def _update_pristine(self) -> tuple[set[str], set[str]]:
        """Returns all its files, and those that are new, gone or different."""
        incoming, is_first = self.home / "incoming", not self.record.sent
        remove(incoming)
        unpack(str(self.home), str(incoming))
        arrived = set(_files(incoming))
        gone = set(self.record.sent).intersection(self.job["source"]["deleted"]) - arrived
        for name in gone:
            remove(self.pristine / name)
        edited = {name for name in arrived if not is_same(incoming / name, self.pristine / name)}
        for name in edited:
            remove(self.pristine / name)
            (self.pristine / name).parent.mkdir(parents=True, exist_ok=True)
            (incoming / name).rename(self.pristine / name)
            if not is_first:
                # Build tools must see it as newer than their output, whatever our clock says.
                os.utime(self.pristine / name, follow_symlinks=False)
        self.pristine.mkdir(exist_ok=True)
        remove(incoming)
        return (set(self.record.sent) - gone) | arrived, edited | gone

    def _undo_install(self, redo: Redo) -> set[str]:
        """Returns what may stay in the project's folder."""
        job, record, environments = self.job, self.record, []
        record.is_installed = False
        for done in (self.prepared, self.home / "checked"):
            done.unlink(missing_ok=True)
        if redo is Redo.PACKAGES:
            record.listing = None
            for name in _OWN_ENVIRONMENTS:
                remove(self.home / name)
        else:
            # pip passes over a wheel of the version that it has.
            for info in list(packages.copies_of(self.root, record.listing or {})):
                packages.uninstall(info)
            record.listing = packages.list_packages(record.package_folders)
            # They may hold gigabytes that are still good. But `uv venv` refuses one that exists.
            if "uv venv" not in (job["install"] or ""):
                environments = [n for n in record.install.written if self._is_environment(n)]
        spared = {*environments, *folders_above(environments)}
        record.install = Step(written=sorted(spared.difference(folders_above(record.sent))))
        return spared

    def _is_environment(self, name: str) -> bool:
        marks = ["pyvenv.cfg", *["conda-meta"] * bool(self.job["environment"])]
        return any(os.path.exists(self.root / name / mark) for mark in marks)

    def _replace(self, stale: set[str], present: Stamps) -> None:
        """Deletes these, and puts back those of them that were sent."""
        stale = _with_content(stale, present)
        for name in sorted(stale.intersection(present)):
            folder = name.rpartition("/")[0]
            if folder not in stale:
                remove(self.root / name)
                if name.endswith(".py"):
                    stale_caches.delete_bytecode(self.root / name)
        for name in self.record.sent:
            if name in stale or name not in present:
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.pristine / name, self.root / name, follow_symlinks=False)

    def _scan(self) -> Stamps:
        return scan(str(self.root), folders_above(self.record.sent))

    def _save(self, stamps: Stamps) -> None:
        record = self.record
        expected = {*record.sent, *record.install.written, *record.build.written}
        expected |= folders_above(expected)
        record.stamps = {name: stamp for name, stamp in stamps.items() if name in expected}
        self.saved.with_suffix(".new").write_text(json.dumps(record, default=vars))
        self.saved.with_suffix(".new").replace(self.saved)

    # The steps.

    @contextlib.contextmanager
    def _watching(self, step: Step) -> Iterator[None]:
        """Records what a step reads and writes, unless it fails."""
        record = self.record
        with RECORDING:
            inputs.mark_unread(self.root, record.sent)
            before = self._scan()
            self._save(before)
        yield
        with RECORDING:
            step.read = sorted(inputs.files_read(self.root, record.sent).union(step.read))
            after = self._scan()
            written = (n for n in differences(before, after) if not _is_bytecode(n))
            step.written = sorted({*step.written, *written})
            listing = packages.list_packages(record.package_folders)
            step.has_changed_packages |= listing != record.listing
            record.listing = listing
            self._save(after)

    def install(self, machine: Machine) -> None:
        record = self.record
        is_images = not (self.job["own_environment"] or machine.python.startswith(f"{self.home}/"))
        if record.listing is None and is_images:
            packages.restore_image_packages(machine.shell, machine.python, machine.install_env)
        # Without a command, only `needs` are installed, which have nothing to do with the tree.
        with self._watching(record.install) if self.job["install"] else contextlib.nullcontext():
            first_python = machine.python
            try:
                machine.install()
            finally:
                # After a failure too: a compiler's error is no reason to fetch all packages again.
                self._note_packages(machine, {first_python, machine.python})
        with RECORDING:
            record.is_installed = True
            self.prepared.write_text(machine.python)
            self._save(record.stamps)

    def _note_packages(self, machine: Machine, pythons: set[str]) -> None:
        record = self.record
        found = [packages.package_folders(machine.shell, python) for python in pythons]
        with RECORDING:
            record.package_folders = [each for own, others in found for each in own + others]
            record.listing = packages.list_packages(record.package_folders)
            self._save(record.stamps)

    def build(self, machine: Machine) -> None:
        """On top of its earlier output if there is any, and from clean if that goes wrong."""
        record = self.record
        earlier = {n: record.stamps[n] for n in record.build.written if n in record.stamps}
        try:
            self._run_build(machine)
        except SetupError:
            if not (earlier and record.can_undo_build):
                raise
        else:
            # With the same inputs, a file can only grow if the build appends to it.
            grown = (n for n, was in earlier.items() if record.stamps.get(n, was)[1:2] > was[1:2])
            if all(map(_LOG.search, grown)) or not record.can_undo_build:
                return
        with RECORDING:
            present = self._scan()
            stale = {*record.build.written, *differences(record.stamps, present)}
            record.build = Step()
            self._replace({name for name in stale if not name.endswith(".git")}, present)
        self._run_build(machine)

    def _run_build(self, machine: Machine) -> None:
        with self._watching(self.record.build):
            machine.shell.run("build", self.job["build"] or "", variables=machine.install_env)


def _is_bytecode(name: str) -> bool:
    return os.path.basename(name) == "__pycache__"


def _with_content(names: set[str], present: Stamps) -> set[str]:
    found = set(names)
    for name in present:
        if name.rpartition("/")[0] in found:
            found.add(name)
    return found


def _files(folder: Path) -> Iterator[str]:
    for top, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(top, name))]
        yield from (os.path.relpath(os.path.join(top, name), folder) for name in files + links)
