"""What follows from an option of a snapshot plugin.

Where there are several workers, syrupy deletes no unused snapshot, and inline-snapshot refuses all
its options.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..settings import Settings
from .request import Request

UPDATE, INLINE = "--snapshot-update", "--inline-snapshot"
_CHANGES_FILES = {"create", "fix", "trim", "update"}


class SnapshotPlan:
    def __init__(self, request: Request, settings: Settings) -> None:
        self._settings, options = settings, request.options
        self._updates, self._inline = options.updates_snapshots, set(options.inline_snapshot)
        self._inline -= {"disable"}
        origins = (settings.origins.get(name, "") for name in ("shards", "workers"))
        is_typed = request.arguments.numprocesses_typed or any(o.startswith("--") for o in origins)
        self.needs_one_worker = bool(self._inline) or (self._updates and not is_typed)
        # A file's snapshots are stored together, so two machines would disagree on them.
        self.dist = "loadfile" if self._updates else request.arguments.dist

    def notices(self, in_place: bool) -> Iterator[str]:
        settings, option = self._settings, INLINE if self._inline else UPDATE
        if self.needs_one_worker and ((settings.shards or 1) > 1 or settings.workers != 1):
            yield f"With {option}, one worker runs all tests."
        writes = self._updates or self._inline & _CHANGES_FILES
        if writes and not (in_place or settings.sync_back or settings.artifacts):
            pattern = "test_*.py" if self._inline else "__snapshots__/"
            yield (
                f"What {option} writes will stay on the machine. "
                f"To bring it back, add --remote-gpu-sync-back='{pattern}'."
            )
