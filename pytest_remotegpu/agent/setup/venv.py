"""An environment of our own on somebody's host: it sees the host's packages, and changes none."""

from __future__ import annotations

import glob
import json
import os
import shlex
from collections.abc import Callable

from .shell import SetupError

_PACKAGE_FOLDERS = (
    "import json, sys; print(json.dumps([p for p in sys.path if p.endswith('-packages')]))"
)


def make_overlay(base_python: str, folder: str, ask: Callable[..., str]) -> str:
    """Return the Python of a new virtual environment on top of `base_python`'s packages."""
    # `--system-site-packages` would miss the packages of a base that is itself an environment,
    # and Debian's Python has no ensurepip.
    ask(base_python, "-m", "venv", "--without-pip", folder)
    python = os.path.join(folder, "bin", "python")
    if not os.path.exists(python):
        text = f"{base_python} cannot make a virtual environment. Change the `python` setting."
        raise SetupError("python", text, True)
    own = json.loads(ask(python, "-c", _PACKAGE_FOLDERS))
    inherited = json.loads(ask(base_python, "-c", _PACKAGE_FOLDERS))
    with open(os.path.join(own[-1], "zz_host_packages.pth"), "w") as file:
        # An editable install's finder comes last, and so would lose to the host's own copy.
        file.write("import sys; sys.meta_path.sort(key=lambda f: 'editable' not in f.__module__)\n")
        file.writelines(f"import site; site.addsitedir({path!a})\n" for path in inherited)
    if not ask(python, "-m", "pip", "--version"):
        ask(python, "-m", "ensurepip")
    _wrap_scripts(base_python, python)
    return python


def _wrap_scripts(base_python: str, python: str) -> None:
    """Make the host environment's scripts, such as torchrun, see what is installed in ours."""
    scripts = os.path.dirname(base_python)
    if scripts in ("/usr/bin", "/bin"):
        return
    for script in glob.glob(os.path.join(glob.escape(scripts), "*")):
        wrapper = os.path.join(os.path.dirname(python), os.path.basename(script))
        if os.path.exists(wrapper) or not os.path.isfile(script) or not os.access(script, os.R_OK):
            continue
        with open(script, "rb") as file:
            if not file.readline(1000).startswith(b"#!" + os.fsencode(scripts) + b"/python"):
                continue
        with open(wrapper, "w") as text:
            text.write(f'#!/bin/sh\nexec {shlex.join([python, script])} "$@"\n')
        os.chmod(wrapper, 0o755)
