"""Notices changes to a kept machine's Python packages, and undoes those in the image's Python.

An environment that the agent or the install has made is simply deleted. The image's own cannot be,
so its packages are listed before the first install.
"""

from __future__ import annotations

import contextlib
import csv
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from .changes import remove
from .inputs import text_of
from .shell import SetupError, Shell

# The step that fails if a kept machine cannot be made like a fresh one. Another is then rented.
REUSE = "reuse"
# By path: when each entry of a `site-packages` was written. It is 0 for a package's folder, whose
# time changes with its bytecode.
Listing = dict[str, int]

_FOLDERS = """import json, site, sys, sysconfig
own = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
own += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
print(json.dumps([own, [path for path in sys.path if path.endswith("-packages")]]))"""


def package_folders(shell: Shell, python: str) -> tuple[list[str], list[str]]:
    """Those into which an installer writes, and those from which Python imports."""
    written, imported = json.loads(shell.ask(python, "-c", _FOLDERS) or "[[], []]")
    return written, imported


def list_packages(folders: Iterable[str]) -> Listing:
    listing = {}
    for folder in set(map(os.path.realpath, folders)):
        with contextlib.suppress(OSError):
            for entry in os.scandir(folder):
                if not entry.is_dir() or entry.name.endswith("-info"):
                    listing[entry.path] = entry.stat(follow_symlinks=False).st_mtime_ns
                elif entry.name != "__pycache__":
                    listing[entry.path] = 0
    return listing


def _name_of(info: str) -> str:
    return os.path.basename(info).partition("-")[0].lower().replace(".", "_")


def _is_from_conda(info: str) -> bool:
    return text_of(Path(info, "INSTALLER")).strip() == "conda"


def _pin_of(info: str) -> str:
    """What gets the same package from an index; empty if nothing does."""
    if not info.endswith(".dist-info") or _is_from_conda(info):
        return ""
    is_from_index = not os.path.exists(f"{info}/direct_url.json")
    return Path(info).stem.replace("-", "==", 1) if is_from_index else ""


def restore_image_packages(shell: Shell, python: str, variables: dict[str, str]) -> None:
    """The first call for an interpreter only lists what it has."""
    path, folders = Path(shell.home, "image-packages"), package_folders(shell, python)[0]
    saved, key = json.loads(text_of(path) or "{}"), os.pathsep.join(folders)
    if key in saved:
        had, pins = saved[key]
        _restore(shell, folders, had, pins, variables)
    listing = list_packages(folders)
    saved[key] = [listing, {info: _pin_of(info) for info in listing if info.endswith("-info")}]
    path.with_suffix(".new").write_text(json.dumps(saved))
    path.with_suffix(".new").replace(path)


def _restore(
    shell: Shell, folders: list[str], had: Listing, pins: dict[str, str], variables: dict[str, str]
) -> None:
    now = list_packages(folders)
    new = [info for info in now if info.endswith("-info") and info not in had]
    if any(map(_is_from_conda, new)):
        raise SetupError(REUSE, "conda has changed the image's packages.", True)
    # pip itself replaces other versions of the image's packages, and may be one of them.
    names = set(map(_name_of, pins))
    added = [info for info in new if _name_of(info) not in names]
    doomed = {path for info in added for path in _files_of(info)}
    # Two distributions may have the same file, as the builds of one library for two CUDAs do.
    sharing = [info for info in pins if doomed and not doomed.isdisjoint(_files_of(info))]
    for info in sharing:
        os.utime(info)
    for info in added:
        uninstall(info)
    lost = [info for info in pins if now.get(info) != had[info] or info in sharing]
    if unknown := [_name_of(info) for info in lost if not pins[info]]:
        raise SetupError(REUSE, f"The image's {unknown[0]} was replaced.", True)
    if lost:
        command = ["pip", "install", "-q", "--no-deps", "--force-reinstall"]
        shell.run(REUSE, shlex.join([*command, *(pins[i] for i in lost)]), True, 600, variables)
    for path in list_packages(folders).keys() - had.keys():
        if not (path.endswith("-info") and _name_of(path) in names):
            remove(Path(path))


def copies_of(root: Path, listing: Listing) -> Iterator[str]:
    """The `.dist-info` folders of what was installed from the project, and not as editable."""
    for info in listing:
        if info.endswith(".dist-info") and (text := text_of(Path(info, "direct_url.json"))):
            origin = json.loads(text)
            is_ours = f"{root}/" in unquote(origin["url"]) + "/"
            if is_ours and not origin.get("dir_info", {}).get("editable"):
                yield info


def folder_names_of(info: str) -> set[str]:
    return {os.path.basename(os.path.dirname(path)) for path in _files_of(info)}


def _files_of(info: str) -> list[str]:
    rows = csv.reader(text_of(Path(info, "RECORD")).splitlines())
    return [os.path.normpath(os.path.join(info, "..", row[0])) for row in rows if row]


def uninstall(info: str) -> None:
    files = _files_of(info)
    for path in files:
        with contextlib.suppress(OSError):
            os.unlink(path)
    remove(Path(info))
    # An empty folder would still import, as a namespace package.
    site = Path(info).parent
    for folder in sorted({up for path in files for up in Path(path).parents}, reverse=True):
        with contextlib.suppress(OSError):
            if site in folder.parents and set(os.listdir(folder)) <= {"__pycache__"}:
                shutil.rmtree(folder)
