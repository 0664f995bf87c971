"""Brings a kept machine's tree up to date, and clears it for a new install.

A second, pristine copy holds the tree as it was sent. So whatever a test or a shell has done to
the project's files is undone too.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...protocol.spec import Job
from .reinstall import (
    install_scripts,
    invalidate_kernel_caches,
    needs_reinstall,
    recipe_of,
    uninstall_copies,
)
from .upload import unpack


def receive(job: Job, prepared: str) -> list[object] | None:
    """Unpack the upload. The file `prepared` is removed if the project must be installed again.

    Returns the install's recipe, or None if the machine serves this run alone.
    """
    home, root = Path(job["home"]), Path(job["root"])
    pristine, incoming, notes = home / "pristine", home / "incoming", home / "synced"
    if not (job["keep"] or pristine.exists()):
        unpack(job["home"], job["root"])
        return None
    unpack(job["home"], str(incoming))
    before = json.loads(notes.read_text()) if notes.exists() else {"stamps": {}}
    gone = set(job["source"]["deleted"]).difference(_files(incoming))
    changed = {name for name in gone if _remove(pristine, name)}
    for name in _files(incoming):
        if not _same(incoming / name, pristine / name):
            changed.add(name)
            _place(incoming / name, pristine, name)
    shutil.rmtree(incoming, ignore_errors=True)
    changed.update(name for name, stamp in before["stamps"].items() if _stamp(root / name) != stamp)
    if before["stamps"]:
        invalidate_kernel_caches(job, changed, before["stamps"])

    recipe = recipe_of(job, pristine)
    python = Path(prepared).read_text() if os.path.exists(prepared) else ""
    if (
        not python
        or recipe != before.get("recipe")
        or needs_reinstall(changed, job, python)
        or changed & install_scripts(job, pristine, [*_files(pristine), *gone])
    ):
        for done in (Path(prepared), home / "checked"):
            done.unlink(missing_ok=True)
        # Build tools miss some changes, such as a header's, so the old binaries are deleted.
        _clear(root)
        uninstall_copies(job)
        changed = set(_files(pristine))
    for name in changed:
        _remove(root, name)
    for name in changed:
        if os.path.lexists(pristine / name):
            _place(pristine / name, root, name)
    record_state(job, recipe)
    return recipe


def record_state(job: Job, recipe: list[object]) -> None:
    """Records the size, time and mode of each file, so that the next run can find changes."""
    home, root = Path(job["home"]), Path(job["root"])
    stamps = {name: _stamp(root / name) for name in _files(home / "pristine")}
    (home / "synced").write_text(json.dumps({"recipe": recipe, "stamps": stamps}))


def _files(folder: Path) -> Iterator[str]:
    for top, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(top, name))]
        yield from (os.path.relpath(os.path.join(top, name), folder) for name in files + links)


def _stamp(path: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return [status.st_size, status.st_mtime_ns, status.st_mode]
    return None


def _same(new: Path, old: Path) -> bool:
    with contextlib.suppress(OSError):
        if new.lstat().st_mode == old.lstat().st_mode:
            if new.is_symlink():
                return os.readlink(new) == os.readlink(old)
            return filecmp.cmp(new, old, False)
    return False


def _place(source: Path, folder: Path, name: str) -> None:
    """The copy gets the present time, so that build tools see it as newer than their output."""
    target = folder / name
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    shutil.copy(source, target, follow_symlinks=False)


def _remove(folder: Path, name: str) -> bool:
    path = folder / name
    try:
        path.unlink()
    except OSError:
        return False
    # A .pyc is validated by whole seconds, and an empty folder would still import as a package.
    for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*"):
        compiled.unlink()
    with contextlib.suppress(OSError):
        (path.parent / "__pycache__").rmdir()
    with contextlib.suppress(OSError):
        for parent in list(Path(name).parents)[:-1]:
            (folder / parent).rmdir()
    return True


def _clear(folder: Path) -> None:
    """Deletes all but virtual environments, which may hold gigabytes that are still good."""
    for path in list(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif not (path / "pyvenv.cfg").exists():
            _clear(path)
            with contextlib.suppress(OSError):
                path.rmdir()
