"""Activates a conda or pixi environment, whose packages may need variables of their own."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shlex
import sys

from .shell import Shell

_SET_BY_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


def _conda_script(prefix: str) -> str:
    """What `conda activate` does. conda itself is often not on the PATH of a login."""
    variables = {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": os.path.basename(prefix)}
    top = glob.escape(prefix)
    for path in [*sorted(glob.glob(top + "/etc/conda/env_vars.d/*")), prefix + "/conda-meta/state"]:
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            found = json.load(file)
            variables.update(found.get("env_vars", {}) if path.endswith("/state") else found)
    lines = [f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()]
    scripts = sorted(glob.glob(top + "/etc/conda/activate.d/*.sh"))
    return "\n".join([*lines, *(f". {shlex.quote(script)}" for script in scripts)])


def activate(shell: Shell, python: str, script: str) -> None:
    """Adds what `script` exports to the machine's environment. The default is conda's script."""
    prefix = os.path.dirname(os.path.dirname(python))
    is_active = shell.environment.get("CONDA_PREFIX") == prefix
    if not script and (is_active or not os.path.isdir(prefix + "/conda-meta")):
        return
    # Not through the command's output, which is logged: the variables include secrets.
    saved = os.path.join(shell.home, "activated")
    dump = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"
    command = shlex.join([sys.executable, "-ISc", dump, saved])
    shell.run("python", f"{script or _conda_script(prefix)}\n{command}")
    with open(saved) as file:
        variables = json.load(file)
    os.remove(saved)
    shell.environment.update({k: v for k, v in variables.items() if k not in _SET_BY_THE_SHELL})
