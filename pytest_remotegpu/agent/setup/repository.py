"""Turns the snapshots that came with an upload into git repositories.

`project/repository.py` makes them, and says what they hold.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from .upload import snapshot_folder


def restore_repositories(home: str, root: str, environment: dict[str, str]) -> None:
    """A failure leaves that folder without a repository, which most projects do not miss."""
    snapshots = Path(snapshot_folder(home))
    # A kept machine has the last run's.
    shutil.rmtree(Path(root, ".git"), ignore_errors=True)
    for path in sorted(snapshots.glob("*.json")):
        snapshot = json.loads(path.read_text())
        folder = Path(root, snapshot["folder"])
        shutil.rmtree(folder / ".git", ignore_errors=True)
        try:
            _restore(folder, snapshot, path.with_suffix(".pack"), environment)
        except (OSError, subprocess.CalledProcessError):
            shutil.rmtree(folder / ".git", ignore_errors=True)
    shutil.rmtree(snapshots, ignore_errors=True)


def _restore(folder: Path, snapshot: Any, pack: Path, environment: dict[str, str]) -> None:
    def git(*args: str, given: str = "", **variables: str) -> str:
        output = subprocess.check_output(
            ["git", *args],
            cwd=folder,
            env={
                **environment,
                "GIT_DIR": str(folder / ".git"),
                "GIT_WORK_TREE": str(folder),
                **variables,
            },
            input=os.fsencode(given),
            stderr=subprocess.DEVNULL,
        )
        return os.fsdecode(output)

    head, branch = snapshot["head"], snapshot["branch"]
    git("init", "-q", "--template=", GIT_DEFAULT_HASH="sha1" if len(head) == 40 else "sha256")
    git("index-pack", str(pack.rename(folder / ".git/objects/pack/pack-snapshot.pack")))
    if snapshot["shallow"]:
        (folder / ".git/shallow").write_text("".join(f"{sha}\n" for sha in snapshot["shallow"]))
    # `inputs.mark_unread` changes each file's ctime, for which git would read them all again.
    for name, value in {**snapshot["settings"], "core.trustctime": "false"}.items():
        git("config", name, value)
    refs = {**snapshot["refs"], **({branch: head} if branch else {})}
    git("update-ref", "--stdin", given="".join(f"create {n} {sha}\n" for n, sha in refs.items()))
    (folder / ".git/HEAD").write_text(f"ref: {branch}\n" if branch else f"{head}\n")

    # `git add` stores the content of each uploaded file, which the snapshot leaves out.
    git("read-tree", "HEAD")
    # Files above that threshold go into one pack, which spares the disk a new file for each.
    quickly = ("-c", "core.compression=0", "-c", "core.bigFileThreshold=1")
    git(*quickly, "add", "--update")
    # This keeps what the index has learnt of the unchanged files, so they are not read again.
    git("read-tree", "--reset", "HEAD")
    git(
        "update-index",
        "-z",
        "--index-info",
        given="".join(f"{row}\0" for row in snapshot["staged"]),
    )

    # What is still missing was withheld, or is stored with Git LFS. It counts as unchanged.
    stored = set(git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split())
    entries = (entry.split("\t", 1) for entry in git("ls-files", "-z", "--stage").split("\0")[:-1])
    missing = (
        path for info, path in entries if info.split()[1] not in stored and info[:6] != "160000"
    )
    git(
        "update-index", "-z", "--skip-worktree", "--stdin", given="".join(f"{p}\0" for p in missing)
    )
    with contextlib.suppress(subprocess.CalledProcessError):
        git("update-index", "-q", "--refresh")
