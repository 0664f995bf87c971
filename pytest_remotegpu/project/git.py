"""Runs git on the user's checkout."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path


def run_git(
    folder: Path, *args: str, timeout: float = 120, **variables: str
) -> tuple[int, str, str]:
    environment = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **variables}
    try:
        done = subprocess.run(
            ["git", *args],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 127, "", str(error)
    return done.returncode, os.fsdecode(done.stdout), done.stderr.decode(errors="replace")


def git(folder: Path, *args: str) -> str | None:
    """The output, or None if git is missing or fails."""
    code, output, _ = run_git(folder, *args)
    return None if code else output.removesuffix("\n")
