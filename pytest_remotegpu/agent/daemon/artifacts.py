"""Sends back the files that match the `artifacts` setting."""

from __future__ import annotations

import base64
import glob
import os
from typing import TYPE_CHECKING

from ...protocol.events import Artifact

if TYPE_CHECKING:
    from .supervisor import Supervisor

_PART_BYTES = 1 << 19
# Each file counts for a disk block at least, which bounds their number too.
_LEAST_BYTES = 4096


def send_artifacts(supervisor: Supervisor) -> None:
    job = supervisor.job
    folder = os.path.join(job["root"], job["cwd"])
    paths: set[str] = set()
    for pattern in job["artifacts"]:
        for match in glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True):
            inside = (os.path.join(top, n) for top, _, files in os.walk(match) for n in files)
            paths.update(filter(os.path.isfile, [match, *inside]))
    room = job["artifact_limit"]
    for path in sorted(paths):
        name, size = os.path.relpath(path, folder), os.path.getsize(path)
        if max(size, _LEAST_BYTES) > room:
            supervisor.warn(f"The artifact {name} was left behind: it is past the size limit.")
            continue
        room -= max(size, _LEAST_BYTES)
        with open(path, "rb") as file:
            for offset in range(0, size or 1, _PART_BYTES):
                data = base64.b64encode(file.read(min(_PART_BYTES, size - offset))).decode()
                supervisor.journal.append(
                    Artifact(t="artifact", path=name, offset=offset, data=data)
                )
