"""A container's output, cut into the chunks that its progress file carries one at a time.

It runs on the machine: Python 3.9, and the standard library alone.
"""

from __future__ import annotations

import collections

# A chunk holds its own new lines, those of the one before, and older ones: 64 kB at most.
NEW_LINES = 72
OLD_LINES = 8
LONGEST_LINE = 400
TURNS = 2


class Chunks:
    """A chunk may be overwritten before it is stored, so every line goes out several times."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.waiting: collections.deque[str] = collections.deque()
        self.sent: list[str] = []
        self.tail: list[str] = []
        self.position = 0
        # The lines still to be repeated once the output is complete.
        self.owed = 0

    def add(self, line: str) -> None:
        """Only once, although the agent shows its frames again and again."""
        line = line.strip()[:LONGEST_LINE]
        if line and line not in self.seen:
            self.seen.add(line)
            self.waiting.append(line)

    def is_backed_up(self) -> bool:
        return len(self.waiting) >= NEW_LINES

    def take(self, complete: bool) -> list[str]:
        """The next chunk; empty if there is nothing to say."""
        new = [self.waiting.popleft() for _ in range(min(NEW_LINES, len(self.waiting)))]
        lines, self.tail = self.tail + new, new
        if lines:
            older = self.older(OLD_LINES)
            self.sent += new
            self.owed = TURNS * len(self.sent)
        else:
            older = self.older(min(self.owed, 2 * NEW_LINES) if complete else 0)
            self.owed -= len(older)
        return list(dict.fromkeys(older + lines))

    def older(self, count: int) -> list[str]:
        start = self.position
        self.position += min(count, len(self.sent))
        lines = [self.sent[index % len(self.sent)] for index in range(start, self.position)]
        self.position %= len(self.sent) or 1
        return lines
