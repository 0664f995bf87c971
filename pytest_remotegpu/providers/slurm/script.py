"""The batch script of a job, and the step by which `srun` enters it."""

from __future__ import annotations

import shlex
from pathlib import Path

from ...packing import strip_source

NO_PYTHON = 90
# The node's own login gives the job its environment, modules included.
_SCRIPT = """\
#!/bin/bash
unset LD_LIBRARY_PATH
export PATH=/usr/local/bin:/usr/bin:/bin HOME=~
export USER="$(id -un)"
export LOGNAME="$USER"
exec /bin/bash -l -c {}
"""
_LOGGED_IN = """\
for python in {pythons}; do
  "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' &&
    exec "$python" -I -c {holder}
done
exit {no_python}
"""
_PYTHONS = " ".join(["python3", *(f"python3.{minor}" for minor in range(14, 8, -1))])
# Checks the folder's owner, since another user of the node could have created it first.
_ENTER = '[ -O "$0" ] && [ ! -L "$0" ] && exec /bin/sh "$0/enter" "$1"; echo "$0 is not ready" >&2'


def _job_folder(label: str) -> str:
    """A folder on the node, whose path the job and its steps both derive from the label."""
    return f"/tmp/{label.split()[0]}"


def agent_home(label: str) -> str:
    return f"{_job_folder(label)}/scratch/agent"


def batch_script(label: str, python: str | None, lease_s: float) -> str:
    pythons = _PYTHONS
    if python and "/" in python:
        pythons = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    source = strip_source(Path(__file__).with_name("holder.py").read_text("utf-8"))
    holder = f"{source}\nmain({_job_folder(label)!a}, {agent_home(label)!a}, {lease_s!a})"
    logged_in = _LOGGED_IN.format(pythons=pythons, holder=shlex.quote(holder), no_python=NO_PYTHON)
    return _SCRIPT.format(shlex.quote(logged_in))


def entering_step(label: str, source: str) -> list[str]:
    return ["/bin/sh", "-c", _ENTER, _job_folder(label), source]
