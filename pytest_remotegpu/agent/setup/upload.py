"""Where the working tree arrives, and its unpacking."""

from __future__ import annotations

import os
import stat

from ...protocol.archive import SNAPSHOTS, Entry, read_entries


def archive_path(home: str) -> str:
    return os.path.join(home, "upload.gz")


def snapshot_folder(home: str) -> str:
    return os.path.join(home, "snapshots")


def unpack(home: str, root: str) -> None:
    """The archive is the user's own, so its links and modes arrive as they are."""
    existed: dict[str, bool] = {}
    for entry in read_entries(archive_path(home)):
        top, _, rest = entry.name.partition("/")
        path = f"{snapshot_folder(home)}/{rest}" if top == SNAPSHOTS else f"{root}/{entry.name}"
        folder = path.rpartition("/")[0]
        if folder not in existed:
            existed[folder] = os.path.isdir(folder)
            os.makedirs(folder, exist_ok=True)
        if existed[folder] and os.path.lexists(path):
            os.remove(path)
        _create(path, entry)


def _create(path: str, entry: Entry) -> None:
    if stat.S_ISLNK(entry.mode):
        os.symlink(os.fsdecode(b"".join(entry.content)), path)
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        for chunk in entry.content:
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]
        os.chmod(descriptor, stat.S_IMODE(entry.mode))
        os.utime(descriptor, (entry.mtime, entry.mtime))
    finally:
        os.close(descriptor)
