"""Runs git on the user's checkout."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ..registry import key_variables

# A repository's config can name a command for this, which git would run on reading the index.
_NO_MONITOR = ("-c", "core.fsmonitor=")


def _is_in_bare_repository(folder: Path) -> bool:
    """Whether git would take `folder`, or one above it, for a repository's own `.git`.

    Such a folder can be committed, and git then obeys its config, which can run commands. Only git
    2.38 and later have `safe.bareRepository` against that.
    """
    folder = folder.resolve()
    for each in (folder, *folder.parents):
        if os.path.exists(each / ".git"):
            break
        has_objects = any(os.path.exists(each / name) for name in ("objects", "commondir"))
        if has_objects and os.path.lexists(each / "HEAD"):
            return True
    return False


def _environment(**variables: str) -> dict[str, str]:
    """git gets no account key."""
    keys = key_variables()
    environment = {name: value for name, value in os.environ.items() if name not in keys}
    return {**environment, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **variables}


def run_git(
    folder: Path, *args: str, timeout: float = 120, given: str = "", **variables: str
) -> tuple[int, str, str]:
    """The exit code, output and errors. `given` is the input."""
    if _is_in_bare_repository(folder):
        return 128, "", f"{folder} is in a bare repository"
    try:
        done = subprocess.run(
            ["git", *_NO_MONITOR, *args],
            cwd=folder,
            env=_environment(**variables),
            input=os.fsencode(given),
            capture_output=True,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 127, "", str(error)
    return done.returncode, os.fsdecode(done.stdout), done.stderr.decode(errors="replace")


def start_git(
    folder: Path, *args: str, lines: Iterable[str], output: IO[bytes] | int
) -> subprocess.Popen[bytes]:
    """For a large output, from the top folder of a repository. `lines` are the input."""
    with tempfile.TemporaryFile() as given:
        given.writelines(f"{line}\n".encode() for line in lines)
        given.seek(0)
        return subprocess.Popen(
            ["git", *_NO_MONITOR, *args],
            cwd=folder,
            env=_environment(),
            stdin=given,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )


def git(folder: Path, *args: str) -> str | None:
    """The output, or None if git is missing or fails."""
    code, output, _ = run_git(folder, *args)
    return None if code else output.removesuffix("\n")


def refusal_of_owner(folder: Path) -> str | None:
    """A warning if git refuses the repository because another user owns it, as in a container."""
    errors = run_git(folder, "rev-parse", "--git-dir")[2]
    remedy = next((line.strip() for line in errors.splitlines() if "--add safe.dir" in line), None)
    return remedy and (
        "git refuses this repository, which belongs to another user. Without git, `root` is "
        f"pytest's rootdir, and tracked files that match .gitignore are not sent. Run: {remedy}"
    )
