"""Names the project's files that tests have written or deleted, and sends those of `sync-back`."""

from __future__ import annotations

import base64
import contextlib
import os
import stat
from typing import TYPE_CHECKING

from ...protocol.events import Change, Changes, FilePart
from ...protocol.files import LEAST_BYTES, PART_BYTES, digest_of, matches
from ...protocol.journal import batches
from ..setup.changes import differences, scan

if TYPE_CHECKING:
    from .supervisor import Supervisor

_MOST_UNSENT = 20_000


class ChangeSender:
    """Create it after the install and the build, whose files are not the tests' work."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.journal, job = supervisor.journal, supervisor.job
        self.root, self.rules, self.room = job["root"], job["sync_back"], job["artifact_limit"]
        self.before = scan(self.root)

    def send(self) -> None:
        before, after = self.before, scan(self.root)
        changes: list[Change] = []
        unsent = 0
        # A cache that a test has filled is new and deep, and must not crowd out the others.
        names = sorted(differences(before, after), key=lambda n: (n not in before, n.count("/"), n))
        for name in names:
            is_wanted = matches(self.rules, name)
            unsent += not is_wanted
            is_plain = stat.S_ISREG((after.get(name) or before[name])[0])
            if not is_plain or (unsent > _MOST_UNSENT and not is_wanted):
                continue
            if name in after:
                changes.append(self._written(name, after[name][1], is_wanted))
            # Otherwise it is in a folder that can no longer be listed, or is an environment now.
            elif not os.path.lexists(os.path.join(self.root, name)):
                changes.append((name, "deleted", ""))
        for batch in batches(changes):
            self.journal.append(Changes(t="changes", files=batch))

    def _written(self, name: str, size: int, is_wanted: bool) -> Change:
        path = os.path.join(self.root, name)
        with contextlib.suppress(OSError):
            if is_wanted and max(size, LEAST_BYTES) <= self.room:
                self.room -= max(size, LEAST_BYTES)
                self._send_content(path, name, size)
                return name, "sent", ""
            if self.before.get(name, [])[1:2] == [size]:
                return name, "written", digest_of(path)
        return name, "written", ""

    def _send_content(self, path: str, name: str, size: int) -> None:
        with open(path, "rb") as file:
            for offset in range(0, size or 1, PART_BYTES):
                data = base64.b64encode(file.read(min(PART_BYTES, size - offset))).decode()
                self.journal.append(FilePart(t="file_part", path=name, offset=offset, data=data))
