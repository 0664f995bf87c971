"""A container's output, cut into the chunks that its progress file carries one at a time.

It runs on the machine: Python 3.9, and the standard library alone.
"""

from __future__ import annotations

import collections

# A chunk holds its own new lines, those of the one before, and older ones: 64 kB at most.
NEW_LINES = 72
OLD_LINES = 8
LONGEST_LINE = 400
FINAL_REPEATS = 2


class Chunks:
    """A chunk may be overwritten before it is stored, so every line goes out several times."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.waiting: collections.deque[str] = collections.deque()
        self.sent: list[str] = []
        self.tail: list[str] = []
        self.position = 0
        # How many lines are still to be sent again once the output is complete.
        self.repeats_left = 0

    def add(self, line: str) -> None:
        """Ignores a line that it has seen, since the agent prints each frame repeatedly."""
        line = line.strip()[:LONGEST_LINE]
        if line and line not in self.seen:
            self.seen.add(line)
            self.waiting.append(line)

    def is_backed_up(self) -> bool:
        return len(self.waiting) >= NEW_LINES

    def take(self, complete: bool) -> list[str]:
        """The next chunk; empty if there is nothing to send."""
        new = [self.waiting.popleft() for _ in range(min(NEW_LINES, len(self.waiting)))]
        lines, self.tail = self.tail + new, new
        if lines:
            older = self.older(OLD_LINES)
            self.sent += new
            self.repeats_left = FINAL_REPEATS * len(self.sent)
        else:
            older = self.older(min(self.repeats_left, 2 * NEW_LINES) if complete else 0)
            self.repeats_left -= len(older)
        return list(dict.fromkeys(older + lines))

    def older(self, count: int) -> list[str]:
        start = self.position
        self.position += min(count, len(self.sent))
        lines = [self.sent[index % len(self.sent)] for index in range(start, self.position)]
        self.position %= len(self.sent) or 1
        return lines
