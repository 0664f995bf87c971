"""Where the working tree arrives, and its unpacking."""

from __future__ import annotations

import os
import tarfile
from typing import Any


def archive_path(home: str) -> str:
    return os.path.join(home, "upload.tar.gz")


def snapshot_folder(home: str) -> str:
    return os.path.join(home, "snapshots")


def unpack(home: str, root: str) -> None:
    # The archive is the user's own, and its symlinks and modes must arrive as they are.
    trusted: dict[str, Any] = {"filter": "fully_trusted"} if hasattr(tarfile, "data_filter") else {}
    with tarfile.open(archive_path(home), "r|gz") as archive:
        for member in archive:
            member.uid, member.gid = os.getuid(), os.getgid()
            # No file of a project is in `.git`, so that name holds the repositories' snapshots.
            is_snapshot = member.name.startswith(".git/")
            member.name = member.name.removeprefix(".git/")
            archive.extract(member, snapshot_folder(home) if is_snapshot else root, **trusted)
