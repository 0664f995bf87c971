"""What both ends know of the files that come back from a machine."""

from __future__ import annotations

import hashlib
import os
import re

PART_BYTES = 1 << 19
# Each file counts for a disk block at least, which bounds their number too.
LEAST_BYTES = 4096

# A pattern of `.gitignore` syntax as a regular expression, and False if it is negated.
Rule = tuple[str, bool]


def matches(rules: list[Rule], name: str) -> bool:
    """The last rule that fits decides."""
    return next((wanted for regex, wanted in rules[::-1] if re.search(regex, name)), False)


def digest_of(path: str | os.PathLike[str]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while part := file.read(PART_BYTES):
            digest.update(part)
    return digest.hexdigest()
