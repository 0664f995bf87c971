"""Real test suites, from their source distributions."""

import subprocess
import sys
import tarfile

SUITES = {"toolz": "1.2.0", "click": "8.5.1", "more-itertools": "11.2.1"}


def pip(python, *args):
    done = subprocess.run([python, "-m", "pip", *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def download(name, project):
    requirement = f"{name}=={SUITES[name]}"
    pip(
        sys.executable,
        "download",
        "--no-deps",
        "--no-binary",
        name,
        "-d",
        project.base,
        requirement,
    )
    (archive,) = project.base.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(project.base / "unpacked", filter="data")
    (folder,) = (project.base / "unpacked").iterdir()
    for entry in folder.iterdir():
        entry.replace(project.path / entry.name)
