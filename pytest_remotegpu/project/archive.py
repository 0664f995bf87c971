"""Packs the working tree, and a snapshot of each of its repositories, for upload."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..protocol.archive import CHUNK_BYTES, SNAPSHOTS, header
from .repository import write_snapshot
from .worktree import PRIVATE_KEY, WorkTree

_PLAIN_FILE = stat.S_IFREG | 0o644


def pack(tree: WorkTree, target: Path, keys: Sequence[str], warn: Callable[[str], None]) -> Path:
    """Write the archive, one file at a time. A file that holds an account key stays out."""
    needles, top = [key.encode() for key in keys], f"{tree.root}/"
    compressed: Any = gzip.open(target, "wb", compresslevel=1)  # noqa: SIM115
    with io.BufferedWriter(compressed, CHUNK_BYTES) as archive:
        for name in tree.files:
            status = os.lstat(top + name)
            mode, mtime = tree.mode_of(name, status), int(status.st_mtime)
            if stat.S_ISLNK(status.st_mode):
                link = os.fsencode(_link_target(tree.root / name, tree.root))
                archive.write(header(name, mode, mtime, len(link)) + link)
            elif not _add_file(archive, top + name, name, mode, mtime, needles):
                warn(f"{name} holds the account key, and was not uploaded.")
        for index, prefix in enumerate(tree.repositories):
            scratch = target.with_suffix(".git")
            if snapshot := _snapshot(tree, prefix, scratch, needles, warn):
                _add_file(archive, str(scratch), f"{SNAPSHOTS}/{index}.pack", _PLAIN_FILE, 0, ())
                text = json.dumps({**snapshot, "folder": prefix}).encode()
                archive.write(header(f"{SNAPSHOTS}/{index}.json", _PLAIN_FILE, 0, len(text)) + text)
            scratch.unlink(missing_ok=True)
    return target


def _add_file(
    archive: io.BufferedWriter[Any],
    path: str,
    name: str,
    mode: int,
    mtime: int,
    needles: Sequence[bytes],
) -> bool:
    """Returns False, and adds nothing, if the file holds one of the needles."""
    with open(path, "rb", buffering=0) as file:
        left = os.fstat(file.fileno()).st_size
        if left <= CHUNK_BYTES:
            content = file.readall()
            if any(map(content.__contains__, needles)):
                return False
            archive.write(header(name, mode, mtime, len(content)) + content)
            return True
        if _holds_any(file, needles):
            return False
        file.seek(0)
        archive.write(header(name, mode, mtime, left))
        while left and (chunk := file.read(min(left, CHUNK_BYTES))):
            left -= archive.write(chunk)
    if left:
        raise OSError(f"{name} shrank while it was read")
    return True


def _holds_any(file: io.FileIO, needles: Sequence[bytes]) -> bool:
    window = b""
    while needles and (chunk := file.read(CHUNK_BYTES)):
        window = window[-max(map(len, needles)) :] + chunk
        if any(needle in window for needle in needles):
            return True
    return False


def _link_target(link: Path, root: Path) -> str:
    target = os.readlink(link)
    inside = os.path.isabs(target) and Path(target).is_relative_to(root)
    return (os.path.relpath(target, link.parent) if inside else target).replace(os.sep, "/")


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
    secret = re.compile(b"|".join([*needles, PRIVATE_KEY.pattern]), re.MULTILINE)
    return write_snapshot(folder, target, may_send, secret, whole_history=False)
